"""`STATM`, the Slot-based Time-Space Transformer with Memory buffer: the predictor block, in every variant."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.clips import expect_clip, over_clip
from statm_kernels.layers.initializers import layer_norm
from statm_kernels.layers.linear import Linear
from statm_kernels.layers.statm_fusion import plan_for
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.memory import RingMemory, memory_or_new
from statm_kernels.runtime import paths
from statm_kernels.runtime.checks import expect_choice, expect_positive, expect_shape
from statm_kernels.runtime.unmodified import is_unmodified, only_hooks_differ

_PAPER_QKV_DIM = 128
_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU}


class STATM(nn.Module):
    """Predicts the next frame's slots from the current slots and a memory of earlier ones.

    It is a transformer block whose attention has two branches: across the frame's slots (space), and over the
    remembered frames (time). The defaults are the paper's model.

    Every method takes `slot_mask`, bool [B, N], in which False hides a slot from the others.

    Args:
        dim: the slot size D.
        heads: the number of heads H.
        qkv_dim: H * E, for heads of size E. By default the paper's 128, or `dim` if `heads` does not divide 128.
        mlp_dim: the MLP's hidden size.
        capacity: the frames remembered, the current one included; None keeps all.
        fusion: "t+s" (side by side), "st" (space, then time), "ts" (time, then space) or "none" (space alone).
        temporal: "cs" (a slot sees its own past) or "as" (the past of all slots).
        norm: "post" (a layer norm after each residual sum) or "pre" (before each branch).
        residual: for "t+s", "per_branch" gives each attention its own residual, and "single" one to their sum.
        dropout: in training, on the attention weights and on each branch before its residual sum.
        activation: the MLP's, "relu" or "gelu".
    """

    def __init__(
        self,
        dim: int = 128,
        heads: int = 4,
        qkv_dim: int | None = None,
        mlp_dim: int = 256,
        capacity: int | None = 24,
        fusion: str = "t+s",
        temporal: str | None = "cs",
        norm: str = "post",
        residual: str = "per_branch",
        *,
        dropout: float = 0.0,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        expect_positive(heads=heads, mlp_dim=mlp_dim)
        if qkv_dim is None:
            qkv_dim = dim if _PAPER_QKV_DIM % heads else _PAPER_QKV_DIM
        expect_choice("fusion", fusion, ("t+s", "st", "ts", "none"))
        expect_choice("temporal", temporal, ("cs", "as", None) if fusion == "none" else ("cs", "as"))
        expect_choice("norm", norm, ("post", "pre"))
        expect_choice("residual", residual, ("per_branch", "single") if fusion in ("t+s", "none") else ("per_branch",))
        expect_choice("activation", activation, tuple(_ACTIVATIONS))
        self.fusion = fusion
        self.norm = norm
        self.residual = residual
        self.dropout = dropout
        self.built_with_gelu = activation == "gelu"
        has_time_norm = fusion != "none" and (norm == "pre" or residual == "per_branch")
        has_memory_norm = norm == "pre" and fusion in ("t+s", "ts")
        self.attention = TimeSpaceAttention(
            dim, heads, qkv_dim, capacity, None if fusion == "none" else temporal, dropout=dropout
        )
        self.space_norm = layer_norm(dim)
        self.time_norm = layer_norm(dim) if has_time_norm else None
        self.memory_norm = layer_norm(dim) if has_memory_norm else None
        self.mlp_norm = layer_norm(dim)
        self.mlp = nn.Sequential(
            Linear(dim, mlp_dim, init="lecun"),
            _ACTIVATIONS[activation](),
            Linear(mlp_dim, dim, init="lecun"),
        )

    @property
    def heads(self) -> int:
        """The attention's heads."""
        return self.attention.heads

    @property
    def temporal(self) -> str | None:
        """Whose past a slot sees: "cs", "as", or None without a temporal branch."""
        return self.attention.temporal

    @property
    def capacity(self) -> int | None:
        """The size of the memories that this block starts. No weight depends on it, so it can be set."""
        return self.attention.capacity

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        if capacity is not None:
            expect_positive(capacity=capacity)
        self.attention.capacity = capacity

    def forward(
        self, slots: Tensor, memory: RingMemory | None = None, *, slot_mask: Tensor | None = None
    ) -> tuple[Tensor, RingMemory | None]:
        """One frame, [B, N, D]. Returns the prediction and the memory with that frame in it; None starts a clip."""
        if plan := plan_for(self, slots, slot_mask):
            fused, weights = plan
            # Reading `capacity` takes a microsecond, so only a clip's first step does.
            started = memory if isinstance(memory, RingMemory) else memory_or_new(memory, self.capacity)
            result = fused.step(slots, started, slot_mask, weights)
            if result is not None:
                return result
        return self._composed(slots, memory, slot_mask)

    def sequence(self, clip: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The predictions for a whole clip, [B, T, N, D]: the same as T steps from an empty memory."""
        expect_clip(clip, self.attention.dim)
        if only_hooks_differ(self, STATM) or not is_unmodified(self.attention, TimeSpaceAttention):
            paths.note(self, "step by step", "the block or its attention is hooked or replaced")
            return self._step_by_step(clip, slot_mask)
        if plan := plan_for(self, clip, slot_mask):
            fused, weights = plan
            parts = fused.sequence_parts()
            if parts > 1:
                return self._sequence_in_parts(clip, slot_mask, parts)
            result = fused.sequence(clip, self.capacity, slot_mask, weights)
            if result is not None:
                return result
        return over_clip(self._composed, clip, self.attention.dim, slot_mask)

    def rollout(self, clip: Tensor, steps: int, *, slot_mask: Tensor | None = None) -> Tensor:
        """The `steps` frames after `clip`, [B, steps, N, D], each prediction being fed back as the next frame."""
        expect_positive(steps=steps)
        expect_clip(clip, self.attention.dim)
        if only_hooks_differ(self, STATM):
            paths.note(self, "step by step", "the block is hooked")
        else:
            if plan := plan_for(self, clip, slot_mask):
                fused, weights = plan
                result = fused.rollout(clip, steps, self.capacity, slot_mask, weights)
                if result is not None:
                    return result
            # A frame's keys and values depend on that frame alone, so frames older than the memory holds don't matter.
            clip = clip[:, -(self.capacity or clip.shape[1]) :]
        return self._step_by_step(clip, slot_mask, fed_back=steps - 1)[:, -steps:].contiguous()

    def empty_memory(self, slots: Tensor) -> RingMemory:
        """A memory shaped for frames like `slots`; see `TimeSpaceAttention.empty_memory`."""
        return self.attention.empty_memory(slots)

    def extra_repr(self) -> str:
        return f"fusion={self.fusion!r}, norm={self.norm!r}, residual={self.residual!r}, dropout={self.dropout}"

    def _sequence_in_parts(self, clip: Tensor, slot_mask: Tensor | None, parts: int) -> Tensor:
        clips = clip.chunk(parts)
        masks = [None] * len(clips) if slot_mask is None else slot_mask.chunk(parts)
        return torch.cat([STATM.sequence(self, part, slot_mask=mask) for part, mask in zip(clips, masks, strict=True)])

    def _step_by_step(self, clip: Tensor, slot_mask: Tensor | None, fed_back: int = 0) -> Tensor:
        """The predictions from each frame of `clip`, and then from `fed_back` predictions: [B, T + fed_back, N, D]."""
        step = self if only_hooks_differ(self, STATM) else partial(STATM.forward, self)
        memory = None if torch.is_grad_enabled() else RingMemory(self.capacity).stream()
        predictions: list[Tensor] = []
        for frame in range(clip.shape[1] + fed_back):
            slots = clip[:, frame] if frame < clip.shape[1] else predictions[-1]
            predicted, memory = step(slots, memory, slot_mask=slot_mask)
            predictions.append(predicted)
        return torch.stack(predictions, dim=1)

    def _composed(
        self, slots: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory | None]:
        """A step that calls every sublayer. It defines what the fused kernels compute."""
        expect_shape("slots", slots, "BND", (None, None, self.attention.dim))
        entry = slots if self.memory_norm is None else self.memory_norm(slots)
        if self.fusion == "t+s":
            x, memory = self._time_and_space(slots, entry, memory, slot_mask)
        elif self.fusion == "st":
            x = self._space(slots, slot_mask)
            x, memory = self._time(x, entry, memory, slot_mask)
        elif self.fusion == "ts":
            x, memory = self._time(slots, entry, memory, slot_mask)
            x = self._space(x, slot_mask)
        else:
            x = self._space(slots, slot_mask)
            memory = None
        x = x + self._drop(self.mlp(self._pre_norm(self.mlp_norm, x)))
        return self._post_norm(self.mlp_norm, x), memory

    def _drop(self, branch: Tensor) -> Tensor:
        return functional.dropout(branch, self.dropout) if self.dropout and self.training else branch

    def _pre_norm(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        """`norm(x)` in a pre-norm block, and `x` otherwise."""
        return norm(x) if norm is not None and self.norm == "pre" else x

    def _post_norm(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        """`norm(x)` in a post-norm block, and `x` otherwise."""
        return norm(x) if norm is not None and self.norm == "post" else x

    def _space(self, x: Tensor, slot_mask: Tensor | None) -> Tensor:
        space, _ = self.attention(self._pre_norm(self.space_norm, x), slot_mask=slot_mask, branch="space")
        return self._post_norm(self.space_norm, x + self._drop(space))

    def _time(
        self, x: Tensor, entry: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory | None]:
        query = self._pre_norm(self.time_norm, x)
        time, memory = self.attention(query, memory, entry=entry, slot_mask=slot_mask, branch="time")
        return self._post_norm(self.time_norm, x + self._drop(time)), memory

    def _time_and_space(
        self, x: Tensor, entry: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory | None]:
        # With post-norm all six projections read `x`, and are one matmul.
        sources = {"time_query": self._pre_norm(self.time_norm, x), "entry": entry} if self.norm == "pre" else {}
        for_space = self._pre_norm(self.space_norm, x)
        (time, space), memory = self.attention(for_space, memory, slot_mask=slot_mask, separate=True, **sources)
        time = self._drop(time)
        space = self._drop(space)
        if self.residual == "single":
            return self._post_norm(self.space_norm, x + space + time), memory
        return self._post_norm(self.space_norm, x + space) + self._post_norm(self.time_norm, x + time), memory
