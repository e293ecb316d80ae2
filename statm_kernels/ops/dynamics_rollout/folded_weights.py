"""The weights as a GPU's matmuls read them. They are made at each call, in a few launches for all layers together."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.dynamics_rollout.arguments import Inputs, LayerWeights
from statm_kernels.runtime import compat


class FoldedWeights(NamedTuple):
    """Contiguous weights, with each norm's weight and bias folded into the matmuls after it.

    Every layer then reads the same standardised frame, so one matmul gives the keys and values of them all.
    """

    embed_weight: Tensor  # [dim, D]
    embed_bias: Tensor
    memory_weight: Tensor  # [layers * 2 * dim, dim], to each layer's k_time and v_time
    memory_bias: Tensor
    ages: Tensor  # [layers, capacity, 2 * dim], what an age adds to them; with no rows if ages are not coded
    step_weight: Tensor  # [layers, 4 * dim, dim], to q, k, v and q_time
    step_bias: Tensor
    merge_weight: Tensor  # [layers, dim, 2 * dim], the output projections of time and of space, side by side
    merge_bias: Tensor
    up_weight: Tensor  # [layers, mlp_dim, dim]
    up_bias: Tensor
    down_weight: Tensor  # [layers, dim, mlp_dim]
    down_bias: Tensor
    out_weight: Tensor  # [D, dim]
    out_bias: Tensor

    def cast(self, dtype: torch.dtype) -> "FoldedWeights":
        """These weights in `dtype`, by one launch."""
        if dtype == self.embed_weight.dtype:
            return self
        copies = FoldedWeights._make(torch.empty_like(x, dtype=dtype) for x in self)
        compat.foreach_copy_(copies, self)
        return copies


def fold_weights(inputs: Inputs) -> FoldedWeights:
    """The op's weights, folded in float32. Autograd can follow it."""
    ends = inputs.ends
    layers = _stacked(inputs.layers)
    dim = len(ends.embed_weight)
    step_weight, memory_weight = layers.in_weight.split(4 * dim, dim=1)
    step_bias, memory_bias = layers.in_bias.split(4 * dim, dim=1)
    codes = memory_weight.new_empty(0, dim) if ends.codes is None else ends.codes.float()
    ages = torch.bmm(codes.expand(len(memory_weight), -1, -1), memory_weight.mT)

    step_weight, step_bias = _fold_norm(layers.norm_weight, layers.norm_bias, step_weight, step_bias)
    memory_weight, memory_bias = _fold_norm(layers.norm_weight, layers.norm_bias, memory_weight, memory_bias)
    up_weight, up_bias = _fold_norm(layers.mlp_norm_weight, layers.mlp_norm_bias, layers.up_weight, layers.up_bias)
    return FoldedWeights(
        embed_weight=ends.embed_weight.float(),
        embed_bias=ends.embed_bias.float(),
        memory_weight=memory_weight.flatten(0, 1),
        memory_bias=memory_bias.flatten(),
        ages=ages,
        step_weight=step_weight,
        step_bias=step_bias,
        merge_weight=torch.cat([layers.time_weight, layers.space_weight], dim=2),
        merge_bias=layers.time_bias + layers.space_bias,
        up_weight=up_weight,
        up_bias=up_bias,
        down_weight=layers.down_weight,
        down_bias=layers.down_bias,
        out_weight=ends.out_weight.float(),
        out_bias=ends.out_bias.float(),
    )


def _stacked(layers: list[LayerWeights]) -> LayerWeights:
    """Each field in float32, with a first axis for the layer. One concatenation makes them all."""
    by_field = list(zip(*layers, strict=True))
    joined = torch.cat([x.flatten() for field in by_field for x in field]).float()
    parts = joined.split([len(layers) * x.numel() for x in layers[0]])
    return LayerWeights._make(part.view(len(layers), *x.shape) for part, x in zip(parts, layers[0], strict=True))


def _fold_norm(norm_weight: Tensor, norm_bias: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that give, from a standardised row, what these give from the norm's output."""
    folded_bias = torch.baddbmm(bias[:, None], norm_bias[:, None], weight.mT)
    return weight * norm_weight[:, None], folded_bias[:, 0]
