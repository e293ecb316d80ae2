"""A rollout in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.dynamics_rollout.arguments import (
    Inputs,
    LayerOptions,
    LayerSeeds,
    LayerWeights,
    Options,
    layer_seeds,
)
from statm_kernels.ops.time_space import arguments as attention
from statm_kernels.ops.time_space.reference import time_space_reference
from statm_kernels.runtime.dropout import dropout


def rollout_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """The predicted frames, [B, steps, N, D]. Each step projects all the remembered frames again."""
    ends = inputs.ends
    frames = list(ends.clip.unbind(1))
    for step in range(options.steps):
        remembered = torch.stack(frames[-options.capacity :], dim=1)
        past = functional.linear(remembered, ends.embed_weight, ends.embed_bias)
        x = past[:, -1]
        for layer, (weights, layer_options) in enumerate(zip(inputs.layers, options.layers, strict=True)):
            x = _layer(x, past, ends.codes, weights, layer_options, layer_seeds(ends.seeds, step, layer))
        frames.append(functional.linear(x, ends.out_weight, ends.out_bias))
    return [torch.stack(frames[-options.steps :], dim=1)]


def _layer(
    x: Tensor, past: Tensor, codes: Tensor | None, weights: LayerWeights, options: LayerOptions, seeds: LayerSeeds
) -> Tensor:
    """`x` is [B, N, dim], and `past` [B, L, N, dim], with the oldest frame first."""

    def norm(rows: Tensor) -> Tensor:
        return functional.layer_norm(rows, x.shape[-1:], weights.norm_weight, weights.norm_bias, options.norm_eps)

    def project(rows: Tensor) -> tuple[Tensor, ...]:
        packed = functional.linear(rows, weights.in_weight, weights.in_bias)
        return packed.unflatten(-1, (6, options.heads, -1)).unbind(-3)

    def drop(rows: Tensor, seed: Tensor | None) -> Tensor:
        columns = torch.arange(rows.shape[-1], device=rows.device)
        return rows if seed is None else dropout(rows, options.dropout, seed, columns)

    entries = norm(past)
    if codes is not None:
        entries = entries + codes[: past.shape[1]].flip(0)[:, None]
    q, k, v, q_time, _, _ = project(norm(x))
    *_, keys, values = project(entries)
    time, space = time_space_reference(
        attention.Inputs(q_time, keys, values, q, k, v, seed=seeds.weights),
        attention.Options(dropout_p=options.attention_dropout, separate=True),
    )
    time = functional.linear(time.flatten(2), weights.time_weight, weights.time_bias)
    space = functional.linear(space.flatten(2), weights.space_weight, weights.space_bias)
    x = x + drop(time + space, seeds.attention)
    normed = functional.layer_norm(
        x, x.shape[-1:], weights.mlp_norm_weight, weights.mlp_norm_bias, options.mlp_norm_eps
    )
    hidden = drop(functional.linear(normed, weights.up_weight, weights.up_bias).relu(), seeds.hidden)
    return x + drop(functional.linear(hidden, weights.down_weight, weights.down_bias), seeds.mlp)
