"""`STATMDynamics`: a stack of time-space layers that predicts slots over long horizons."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels.layers.relu_sequential import then_relu
from statm_kernels.layers.time_space_attention import TimeSpaceAttention, expect_clip
from statm_kernels.memory import RingMemory
from statm_kernels.ops.linear.op import Linear
from statm_kernels.ops.time_space.op import MAX_SLOTS, MAX_WIDTH
from statm_kernels.runtime.checks import expect_positive, expect_shape
from statm_kernels.runtime.cpp_eager import runs_on_cpp
from statm_kernels.runtime.fused_op import any_needs_grad
from statm_kernels.runtime.unmodified import is_unmodified, is_unmodified_with_bias, only_hooks_differ

Memories = tuple[RingMemory, ...]


def age_codes(ages: int, dim: int, like: Tensor) -> Tensor:
    """SlotFormer's code for each age, 0 being the newest: sines, and then cosines."""
    rates = 10000 ** (-torch.arange(0, dim, 2, dtype=torch.float64, device=like.device) / dim)
    angles = torch.arange(ages, device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim].to(like.dtype)


class _Layer(nn.Module):
    def __init__(self, dim: int, heads: int, mlp_dim: int, capacity: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.attention = (
            nn.LayerNorm(dim),
            TimeSpaceAttention(dim, heads, capacity=capacity, dropout=dropout),
        )
        self.mlp_norm, self.up, self.down = nn.LayerNorm(dim), Linear(dim, mlp_dim), Linear(mlp_dim, dim)
        self.dropout = nn.Dropout(dropout)
        # As `nn.TransformerEncoderLayer` starts.
        nn.init.uniform_(self.attention.in_proj.weight, -((1.5 / dim) ** 0.5), (1.5 / dim) ** 0.5)
        for out in (self.attention.space_out, self.attention.time_out):
            nn.init.uniform_(out.weight, -(dim**-0.5), dim**-0.5)

    def forward(self, x: Tensor, frame: Tensor, memory: RingMemory | None, codes: Tensor | None) -> tuple[Tensor, Any]:
        attended, memory = self.attention(self.norm(x), memory, entry=self.norm(frame), age_codes=codes)
        x = x + self.dropout(attended)
        hidden = self.dropout(then_relu(self.up, self.mlp_norm(x)))
        return x + self.dropout(self.down(hidden)), memory

    def is_fusable(self, dim: int, mlp_dim: int) -> bool:
        """Whether its parts are those that it was built with, of these widths, and drop nothing."""
        parts, dropout, attention = self._modules, self.dropout, self.attention
        return (
            is_unmodified(dropout, nn.Dropout)
            and not (dropout.training and dropout.p)
            and not (attention.training and attention.dropout)
            and attention.temporal == "cs"
            and attention.head_dim <= MAX_WIDTH
            and _is_fusable(attention.in_proj, nn.Linear, 6 * dim, dim)
            and all(_is_fusable(attention._modules[name], nn.Linear, dim, dim) for name in ("space_out", "time_out"))
            and all(_is_fusable(parts[name], nn.LayerNorm, dim) for name in ("norm", "mlp_norm"))
            and _is_fusable(self.up, Linear, mlp_dim, dim)
            and _is_fusable(self.down, Linear, dim, mlp_dim)
        )


def _is_fusable(layer: Any, kind: type, *weight_shape: int) -> bool:
    return is_unmodified_with_bias(layer, kind) and layer.weight.shape == weight_shape


class STATMDynamics(nn.Module):
    """SlotFormer's transformer with STATM's attention: only the newest frame's slots pass through the layers.

    Every layer remembers the same embedded frames, as keys and values of its own. Their age is added by the op.

    Args:
        slot_dim: the slot width D.
        dim, heads, mlp_dim, layers: of the pre-norm layers, which start as copies of one another.
        capacity: the frames remembered, the current one included.
        ages: whether a frame's age is coded. Without it the past is an unordered set.
    """

    def __init__(
        self,
        slot_dim: int = 128,
        dim: int = 256,
        heads: int = 8,
        mlp_dim: int = 1024,
        layers: int = 4,
        capacity: int = 6,
        dropout: float = 0.1,
        ages: bool = True,
    ) -> None:
        super().__init__()
        expect_positive(slot_dim=slot_dim, mlp_dim=mlp_dim, layers=layers, capacity=capacity)
        self.slot_dim, self.dim, self.ages = slot_dim, dim, ages
        layer = _Layer(dim, heads, mlp_dim, capacity, dropout)
        self.embed, self.out = Linear(slot_dim, dim), Linear(dim, slot_dim)
        self.layers: Any = nn.ModuleList(copy.deepcopy(layer) for _ in range(layers))

    @property
    def capacity(self) -> int:
        return self.layers[0].attention.capacity

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        expect_positive(capacity=capacity)
        for layer in self.layers:
            layer.attention.capacity = capacity

    def forward(self, slots: Tensor, memory: Memories | None = None) -> tuple[Tensor, Memories]:
        """One frame, [B, N, D], as for `STATM`. The memory is a ring for each layer."""
        expect_shape("slots", slots, "BND", (None, None, self.slot_dim))
        return self._step(slots, memory or (None,) * len(self.layers), self._codes(slots))

    def rollout(self, clip: Tensor, steps: int) -> Tensor:
        """The `steps` frames after `clip`, [B, T, N, D], each prediction being fed back: [B, steps, N, D]."""
        expect_positive(steps=steps)
        expect_clip(clip, self.slot_dim)
        if only_hooks_differ(self, STATMDynamics) or not self._has_stock_layers():
            return self._stepped(clip, steps)
        clip, codes = clip[:, -self.capacity :], self._codes(clip)
        if self._runs_fused(clip):
            from statm_kernels.ops.dynamics_rollout.cpp_backend import rollout

            return rollout(self, clip, steps, codes)
        memory: Any = [None if torch.is_grad_enabled() else RingMemory(self.capacity).stream() for _ in self.layers]
        for frame in self.embed(clip[:, :-1]).unbind(1):
            memory = [
                each.attention.remember(each.norm(frame), ring) for each, ring in zip(self.layers, memory, strict=True)
            ]
        future = [clip[:, -1]]
        for _ in range(steps):
            predicted, memory = self._step(future[-1], memory, codes)
            future.append(predicted)
        return torch.stack(future[1:], dim=1)

    def _stepped(self, clip: Tensor, steps: int) -> Tensor:
        """`rollout` with a whole step for every frame, since an edited layer may remember anything."""
        step = self if only_hooks_differ(self, STATMDynamics) else partial(STATMDynamics.forward, self)
        memory = None
        for slots in clip[:, :-1].unbind(1):
            _, memory = step(slots, memory)
        future = [clip[:, -1]]
        for _ in range(steps):
            predicted, memory = step(future[-1], memory)
            future.append(predicted)
        return torch.stack(future[1:], dim=1)

    def _has_stock_layers(self) -> bool:
        """Whether every layer remembers the projections of the same normalised frames, and nothing else."""
        if not all(
            is_unmodified(layer, _Layer) and is_unmodified(layer.attention, TimeSpaceAttention) for layer in self.layers
        ):
            return False
        return len({layer.attention.capacity for layer in self.layers}) == 1

    def _codes(self, slots: Tensor) -> Tensor | None:
        return age_codes(self.capacity, self.dim, slots) if self.ages else None

    def _step(self, slots: Tensor, memory: tuple, codes: Tensor | None) -> tuple[Tensor, Memories]:
        x = frame = self.embed(slots)
        rings = []
        for layer, ring in zip(self.layers, memory, strict=True):
            x, ring = layer(x, frame, ring, codes)
            rings.append(ring)
        return self.out(x), tuple(rings)

    def _runs_fused(self, clip: Tensor) -> bool:
        """Inference on a CPU, with no part edited. The layers themselves are known to be stock."""
        if not runs_on_cpp(clip) or clip.shape[2] > MAX_SLOTS:
            return False
        weights = list(self.parameters())
        if not runs_on_cpp(*weights) or any_needs_grad([clip, *weights]):
            return False
        dim, mlp_dim = self.dim, getattr(self.layers[0].up, "out_features", 0)
        return (
            _is_fusable(self.embed, Linear, dim, self.slot_dim)
            and _is_fusable(self.out, Linear, self.slot_dim, dim)
            and all(layer.is_fusable(dim, mlp_dim) for layer in self.layers)
            and all(weight.is_contiguous() for weight in weights)
        )
