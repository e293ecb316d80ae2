"""`STATMDynamics`: a stack of time-space layers that predicts slots over long horizons."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, cast

import torch
from torch import Tensor, nn

from statm_kernels.layers.clips import expect_clip
from statm_kernels.layers.dynamics_layer import DynamicsLayer, is_fusable_linear
from statm_kernels.layers.linear import Linear
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.memory import RingMemory
from statm_kernels.ops.dynamics_rollout.arguments import Ends, Inputs, Options, draw_seeds
from statm_kernels.ops.dynamics_rollout.op import OP as ROLLOUT
from statm_kernels.runtime import paths
from statm_kernels.runtime.checks import expect_positive, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import is_unmodified, only_hooks_differ

# One for each layer. None starts a clip.
Memories: TypeAlias = Sequence[RingMemory | None]
_Step: TypeAlias = Callable[[Tensor, Memories | None], tuple[Tensor, Memories]]


def age_codes(ages: int, dim: int, like: Tensor) -> Tensor:
    """SlotFormer's code for each age, 0 being the newest: [ages, dim], sines and then cosines.

    It has the dtype and the device of `like`.
    """
    frequencies = 10000 ** (-torch.arange(0, dim, 2, dtype=torch.float64, device=like.device) / dim)
    angles = torch.arange(ages, device=like.device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim].to(like.dtype)


class STATMDynamics(nn.Module):
    """SlotFormer's transformer with STATM's attention: only the newest frame's slots pass through the layers.

    Every layer remembers the same embedded frames, as keys and values of its own. Their age is added by the op.

    Args:
        slot_dim: the slot size D.
        dim, heads, mlp_dim: the size of the pre-norm layers, their heads, and their MLPs' hidden size.
        layers: how many there are. They start as copies of one another.
        capacity: the frames remembered, the current one included.
        dropout: on the attention weights, in the MLPs and on each branch's output, in training.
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
        self.slot_dim = slot_dim
        self.dim = dim
        self.ages = ages
        layer = DynamicsLayer(dim, heads, mlp_dim, capacity, dropout)
        self.embed = Linear(slot_dim, dim)
        self.out = Linear(dim, slot_dim)
        # A ModuleList does not say what it holds.
        self.layers = cast(Sequence[DynamicsLayer], nn.ModuleList(copy.deepcopy(layer) for _ in range(layers)))

    @property
    def capacity(self) -> int:
        """The frames that each layer remembers. No weight depends on it, so it can be set."""
        return cast(int, self.layers[0].attention.capacity)

    @capacity.setter
    def capacity(self, capacity: int) -> None:
        expect_positive(capacity=capacity)
        for layer in self.layers:
            layer.attention.capacity = capacity

    def forward(self, slots: Tensor, memory: Memories | None = None) -> tuple[Tensor, tuple[RingMemory, ...]]:
        """One frame, [B, N, D], as for `STATM`. The memory is a tuple, with a `RingMemory` for each layer."""
        expect_shape("slots", slots, "BND", (None, None, self.slot_dim))
        return self._step(slots, memory, self._codes(slots))

    def rollout(self, clip: Tensor, steps: int) -> Tensor:
        """The `steps` frames after `clip`, [B, T, N, D], each prediction being fed back: [B, steps, N, D]."""
        expect_positive(steps=steps)
        expect_clip(clip, self.slot_dim)
        if only_hooks_differ(self, STATMDynamics) or not self._has_unmodified_layers():
            paths.note(self, "step by step", "the model, a layer or its attention is hooked or replaced")
            return self._rollout_step_by_step(clip, steps)
        clip = clip[:, -self.capacity :]
        codes = self._codes(clip)
        predicted = self._fused_rollout(clip, steps, codes)
        if predicted is not None:
            return predicted
        # The earlier frames' predictions are not wanted, so these frames only go into the memories.
        memory = [None if torch.is_grad_enabled() else RingMemory(self.capacity).stream() for _ in self.layers]
        for frame in self.embed(clip[:, :-1]).unbind(1):
            memory = [layer.remember(frame, ring) for layer, ring in zip(self.layers, memory, strict=True)]
        return _feed_back(partial(self._step, codes=codes), clip[:, -1], memory, steps)

    def _fused_rollout(self, clip: Tensor, steps: int, codes: Tensor | None) -> Tensor | None:
        """`rollout` as one op, or None if a part is edited or the op has no kernels for this call."""
        if reason := ROLLOUT.no_kernels_reason(clip):
            paths.note(self, "layer by layer", reason)
            return None
        if not self._has_fusable_parts():
            paths.note(self, "layer by layer", "a linear layer or a norm is hooked or replaced")
            return None
        layer_options = tuple(layer.fused_options() for layer in self.layers)
        options = Options(steps, self.capacity, layer_options, autocast_dtype(clip.device.type))
        ends = Ends(clip, codes, None, self.embed.weight, self.embed.bias, self.out.weight, self.out.bias)
        weights = [weight for layer in self.layers for weight in layer.fused_weights()]
        if reason := ROLLOUT.reference_reason(Inputs(*ends, *weights), options):
            paths.note(self, "layer by layer", reason)
            return None
        paths.note(self, "fused")
        ends = ends._replace(seeds=draw_seeds(options, clip.device))
        (predicted,) = ROLLOUT([*ends, *weights], options)
        return predicted

    def _rollout_step_by_step(self, clip: Tensor, steps: int) -> Tensor:
        """`rollout` with a whole step for every frame, since an edited layer may remember anything."""
        step = self if only_hooks_differ(self, STATMDynamics) else partial(STATMDynamics.forward, self)
        memory = None
        for slots in clip[:, :-1].unbind(1):
            _, memory = step(slots, memory)
        return _feed_back(step, clip[:, -1], memory, steps)

    def _step(
        self, slots: Tensor, memory: Memories | None, codes: Tensor | None
    ) -> tuple[Tensor, tuple[RingMemory, ...]]:
        frame = self.embed(slots)
        x = frame
        updated = []
        for layer, ring in zip(self.layers, memory or [None] * len(self.layers), strict=True):
            x, new_ring = layer(x, frame, ring, codes)
            updated.append(new_ring)
        return self.out(x), tuple(updated)

    def _codes(self, like: Tensor) -> Tensor | None:
        return age_codes(self.capacity, self.dim, like) if self.ages else None

    def _has_unmodified_layers(self) -> bool:
        """Whether every layer remembers the projections of the same normalised frames, and nothing else."""
        unmodified = all(
            is_unmodified(layer, DynamicsLayer) and is_unmodified(layer.attention, TimeSpaceAttention)
            for layer in self.layers
        )
        return unmodified and len({layer.attention.capacity for layer in self.layers}) == 1

    def _has_fusable_parts(self) -> bool:
        """Whether no part is edited. The layers themselves are known to be unmodified."""
        mlp_dim = getattr(self.layers[0].up, "out_features", 0)
        return (
            is_fusable_linear(self.embed, self.slot_dim, self.dim)
            and is_fusable_linear(self.out, self.dim, self.slot_dim)
            and all(layer.is_fusable(self.dim, mlp_dim) for layer in self.layers)
        )


def _feed_back(step: _Step, slots: Tensor, memory: Memories | None, steps: int) -> Tensor:
    """`steps` predictions, [B, steps, N, D]: the first from `slots`, and each later one from the one before."""
    predictions = []
    for _ in range(steps):
        slots, memory = step(slots, memory)
        predictions.append(slots)
    return torch.stack(predictions, dim=1)
