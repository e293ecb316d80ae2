"""The STATM predictor block, in every variant of the paper."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels.layers.initializers import layer_norm, lecun_linear
from statm_kernels.layers.statm_fusion import plan_for
from statm_kernels.layers.time_space_attention import TimeSpaceAttention, expect_clip, over_clip
from statm_kernels.memory import RingMemory
from statm_kernels.ops.linear.op import through
from statm_kernels.runtime.checks import expect_choice, expect_positive, expect_shape
from statm_kernels.runtime.unmodified import is_unmodified, only_hooks_differ

_PAPER_QKV_DIM = 128


class STATM(nn.Module):
    """Predicts the next frame's slots from the current slots and a memory of earlier ones.

    The defaults are the paper's model.

    Args:
        dim, heads, qkv_dim, mlp_dim: the slot width, the heads and their total width, and the MLP's hidden width.
            `qkv_dim` is by default the paper's 128, or `dim` if `heads` does not divide 128.
        capacity: the frames remembered, the current one included; None keeps all.
        fusion: "t+s" (side by side), "st" (space, then time), "ts" (time, then space) or "none" (space alone).
        temporal: "cs" (a slot sees its own past) or "as" (the past of all slots).
        norm: "post" or "pre".
        residual: for "t+s", "per_branch" gives each attention its own residual, and "single" one to their sum.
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
    ) -> None:
        super().__init__()
        expect_positive(heads=heads, mlp_dim=mlp_dim)
        if qkv_dim is None:
            qkv_dim = dim if _PAPER_QKV_DIM % heads else _PAPER_QKV_DIM
        expect_choice("fusion", fusion, ("t+s", "st", "ts", "none"))
        expect_choice("temporal", temporal, ("cs", "as", None) if fusion == "none" else ("cs", "as"))
        expect_choice("norm", norm, ("post", "pre"))
        expect_choice("residual", residual, ("per_branch", "single") if fusion in ("t+s", "none") else ("per_branch",))
        self.fusion, self.norm, self.residual = fusion, norm, residual
        self.attention = TimeSpaceAttention(dim, heads, qkv_dim, capacity, None if fusion == "none" else temporal)
        self.space_norm = layer_norm(dim)
        has_time_norm = fusion != "none" and (norm == "pre" or residual == "per_branch")
        self.time_norm = layer_norm(dim) if has_time_norm else None
        self.memory_norm = layer_norm(dim) if norm == "pre" and fusion in ("t+s", "ts") else None
        self.mlp_norm = layer_norm(dim)
        self.mlp = nn.Sequential(lecun_linear(dim, mlp_dim), nn.ReLU(), lecun_linear(mlp_dim, dim))

    @property
    def heads(self) -> int:
        return self.attention.heads

    @property
    def temporal(self) -> str | None:
        return self.attention.temporal

    @property
    def capacity(self) -> int | None:
        """The size of the memories that this block starts. No weight depends on it, so it can be set."""
        attention: Any = self._modules["attention"]  # read at every step, and an attribute look-up takes a microsecond
        return attention.capacity

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        self.attention.capacity = RingMemory(capacity).capacity

    def forward(
        self, slots: Tensor, memory: RingMemory | None = None, *, slot_mask: Tensor | None = None
    ) -> tuple[Tensor, RingMemory | None]:
        """One frame, [B, N, D]. Returns the prediction and the memory with that frame in it; None starts a clip."""
        if fused := plan_for(self, slots, slot_mask):
            result = fused[0].step(slots, memory, self.capacity, slot_mask, fused[1])
            if result is not None:
                return result
        return self._composed(slots, memory, slot_mask)

    def sequence(self, clip: Tensor, *, slot_mask: Tensor | None = None) -> Tensor:
        """The predictions for a whole clip, [B, T, N, D]: the same as T steps from an empty memory."""
        expect_clip(clip, self.attention.dim)
        if only_hooks_differ(self, STATM) or not is_unmodified(self.attention, TimeSpaceAttention):
            return self._stepped(clip, 0, slot_mask)
        if fused := plan_for(self, clip, slot_mask):
            if (parts := fused[0].sequence_parts()) > 1:
                masks = [None] * parts if slot_mask is None else slot_mask.chunk(parts)
                pairs = zip(clip.chunk(parts), masks, strict=False)
                return torch.cat([STATM.sequence(self, part, slot_mask=mask) for part, mask in pairs])
            result = fused[0].sequence(clip, self.capacity, slot_mask, fused[1])
            if result is not None:
                return result
        return over_clip(self._composed, clip, self.attention.dim, slot_mask)

    def rollout(self, clip: Tensor, steps: int, *, slot_mask: Tensor | None = None) -> Tensor:
        """The `steps` frames after `clip`, [B, steps, N, D], each prediction being fed back as the next frame."""
        expect_positive(steps=steps)
        expect_clip(clip, self.attention.dim)
        if only_hooks_differ(self, STATM):
            return self._stepped(clip, steps - 1, slot_mask)[:, -steps:].contiguous()
        if fused := plan_for(self, clip, slot_mask):
            result = fused[0].rollout(clip, steps, self.capacity, slot_mask, fused[1])
            if result is not None:
                return result
        # A frame's keys and values depend on that frame alone, so older frames than the memory holds do not matter.
        remembered = clip[:, -(self.capacity or clip.shape[1]) :]
        return self._stepped(remembered, steps - 1, slot_mask)[:, -steps:].contiguous()

    def empty_memory(self, slots: Tensor) -> RingMemory:
        """A memory shaped for frames like `slots`; see `TimeSpaceAttention.empty_memory`."""
        return self.attention.empty_memory(slots)

    def extra_repr(self) -> str:
        return f"fusion={self.fusion!r}, norm={self.norm!r}, residual={self.residual!r}"

    def _stepped(self, clip: Tensor, further: int, slot_mask: Tensor | None) -> Tensor:
        """The predictions for each frame of `clip`, and then `further` ones that are fed back, a step at a time."""
        step = self if only_hooks_differ(self, STATM) else partial(STATM.forward, self)
        memory = None if torch.is_grad_enabled() else RingMemory(self.capacity).stream()
        predictions: list[Tensor] = []
        for frame in range(clip.shape[1] + further):
            slots = clip[:, frame] if frame < clip.shape[1] else predictions[-1]
            predicted, memory = step(slots, memory, slot_mask=slot_mask)
            predictions.append(predicted)
        return torch.stack(predictions, dim=1)

    def _composed(
        self, slots: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory | None]:
        expect_shape("slots", slots, "BND", (None, None, self.attention.dim))
        entry = slots if self.memory_norm is None else self.memory_norm(slots)
        if self.fusion == "t+s":
            mixed, memory = self._side_by_side(slots, entry, memory, slot_mask)
        elif self.fusion == "st":
            mixed, memory = self._time(self._space(slots, slot_mask), entry, memory, slot_mask)
        elif self.fusion == "ts":
            mixed, memory = self._time(slots, entry, memory, slot_mask)
            mixed = self._space(mixed, slot_mask)
        else:
            mixed, memory = self._space(slots, slot_mask), None
        return self._after(self.mlp_norm, mixed + through(self.mlp, self._before(self.mlp_norm, mixed))), memory

    def _before(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        return norm(x) if norm is not None and self.norm == "pre" else x

    def _after(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        return norm(x) if norm is not None and self.norm == "post" else x

    def _space(self, x: Tensor, slot_mask: Tensor | None) -> Tensor:
        space, _ = self.attention(self._before(self.space_norm, x), slot_mask=slot_mask, branch="space")
        return self._after(self.space_norm, x + space)

    def _time(
        self, x: Tensor, entry: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory]:
        query = self._before(self.time_norm, x)
        time, updated = self.attention(query, memory, entry=entry, slot_mask=slot_mask, branch="time")
        return self._after(self.time_norm, x + time), updated

    def _side_by_side(
        self, x: Tensor, entry: Tensor, memory: RingMemory | None, slot_mask: Tensor | None
    ) -> tuple[Tensor, RingMemory | None]:
        sources = {"time_query": self._before(self.time_norm, x), "entry": entry} if self.norm == "pre" else {}
        (time, space), memory = self.attention(
            self._before(self.space_norm, x), memory, slot_mask=slot_mask, separate=True, **sources
        )
        if self.residual == "single":
            return self._after(self.space_norm, x + space + time), memory
        return self._after(self.space_norm, x + space) + self._after(self.time_norm, x + time), memory
