"""`rollout`: all steps of `STATMDynamics.rollout` as one op, for inference on a CPU.

At a batch of one, the layers' own Python would take three times as long as their arithmetic.
"""

from collections.abc import Iterable
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from statm_kernels.ops.dynamics_rollout.arguments import Ends, Inputs, LayerOptions, LayerWeights, Options
from statm_kernels.ops.dynamics_rollout.reference import rollout_reference
from statm_kernels.ops.time_space.op import MAX_SLOTS
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.cpu_shortcut import CpuShortcut
from statm_kernels.runtime.op import any_needs_grad


class RolloutOp(CpuShortcut[Inputs, Options]):
    """The op behind `rollout`."""

    name = "dynamics_rollout"
    inputs_type = Inputs
    options_type = Options
    reference = staticmethod(rollout_reference)

    def obstacle(self, inputs: Inputs, options: Options) -> str | None:
        if any_needs_grad(inputs):
            return "the rollout's kernels have no backward pass"
        _, _, slots, _ = inputs.ends.clip.shape
        return f"the rollout's kernels take at most {MAX_SLOTS} slots" if slots > MAX_SLOTS else None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        batch, _, slots, slot_dim = inputs.ends.clip.shape
        return [Buffer((batch, options.steps, slots, slot_dim), torch.float32)]


OP = RolloutOp()


class _Attention(Protocol):
    heads: int
    in_proj: nn.Linear
    time_out: nn.Linear
    space_out: nn.Linear

    def age_tables(self, age_codes: Tensor) -> tuple[Tensor, Tensor]: ...


class _Layer(Protocol):
    norm: nn.LayerNorm
    attention: _Attention
    mlp_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear


class Dynamics(Protocol):
    """What `rollout` reads of an `STATMDynamics`."""

    @property
    def embed(self) -> nn.Linear: ...
    @property
    def layers(self) -> Iterable[nn.Module]: ...
    @property
    def out(self) -> nn.Linear: ...
    @property
    def capacity(self) -> int: ...


def rollout(model: Dynamics, clip: Tensor, steps: int, age_codes: Tensor | None) -> Tensor:
    """The `steps` frames after `clip`, each prediction being fed back: [B, steps, N, D].

    Args:
        model: only its weights are read, so the caller has to prove that all its parts are unmodified.
        clip: [B, T, N, D].
        age_codes: [capacity, dim], or None if a frame's age is not coded.
    """
    tensors: list[Tensor | None] = [*Ends(clip, *_affine(model.embed), *_affine(model.out))]
    layer_options = []
    for layer in cast(Iterable[_Layer], model.layers):
        attention = layer.attention
        age_tables = (None, None) if age_codes is None else attention.age_tables(age_codes)
        tensors += LayerWeights(
            *age_tables,
            *_affine(layer.norm),
            *_affine(attention.in_proj),
            *_affine(attention.time_out),
            *_affine(attention.space_out),
            *_affine(layer.mlp_norm),
            *_affine(layer.up),
            *_affine(layer.down),
        )
        layer_options.append(LayerOptions(attention.heads, layer.norm.eps, layer.mlp_norm.eps))
    (predicted,) = OP(tensors, Options(steps, model.capacity, tuple(layer_options)))
    return predicted


def _affine(layer: nn.Linear | nn.LayerNorm) -> tuple[Tensor, Tensor]:
    return layer.weight, layer.bias
