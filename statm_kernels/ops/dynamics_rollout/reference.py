"""A rollout in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.dynamics_rollout.arguments import Inputs, LayerOptions, LayerWeights, Options
from statm_kernels.ops.time_space import arguments as attention
from statm_kernels.ops.time_space.reference import time_space_reference


def rollout_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """The predicted frames, [B, steps, N, D]. Each step projects all the remembered frames again."""
    ends = inputs.ends
    frames = list(ends.clip.unbind(1))
    for _ in range(options.steps):
        remembered = torch.stack(frames[-options.capacity :], dim=1)
        past = functional.linear(remembered, ends.embed_weight, ends.embed_bias)
        x = past[:, -1]
        for weights, layer_options in zip(inputs.layers, options.layers, strict=True):
            x = _layer(x, past, weights, layer_options)
        frames.append(functional.linear(x, ends.out_weight, ends.out_bias))
    return [torch.stack(frames[-options.steps :], dim=1)]


def _layer(x: Tensor, past: Tensor, weights: LayerWeights, options: LayerOptions) -> Tensor:
    """`x` is [B, N, dim], and `past` [B, L, N, dim], with the oldest frame first."""

    def project(rows: Tensor) -> tuple[Tensor, ...]:
        normed = functional.layer_norm(rows, x.shape[-1:], weights.norm_weight, weights.norm_bias, options.norm_eps)
        packed = functional.linear(normed, weights.in_weight, weights.in_bias)
        return packed.unflatten(-1, (6, options.heads, -1)).unbind(-3)

    q, k, v, q_time, _, _ = project(x)
    *_, keys, values = project(past)
    inputs = attention.Inputs(q_time, keys, values, q, k, v, weights.age_keys, weights.age_values)
    time, space = time_space_reference(inputs, attention.Options(separate=True))
    x = x + functional.linear(time.flatten(2), weights.time_weight, weights.time_bias)
    x = x + functional.linear(space.flatten(2), weights.space_weight, weights.space_bias)
    normed = functional.layer_norm(
        x, x.shape[-1:], weights.mlp_norm_weight, weights.mlp_norm_bias, options.mlp_norm_eps
    )
    hidden = functional.linear(normed, weights.up_weight, weights.up_bias).relu()
    return x + functional.linear(hidden, weights.down_weight, weights.down_bias)
