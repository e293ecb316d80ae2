"""Slot attention's feature norm and its key and value projections, rewritten so that the projections have no biases.

Only a projection without a bias can move from the P positions to the N slots. A bias is moved into the weight:
normalised features `z` sum to zero over their C channels, so `z + shift` sums to the constant `C * shift`, and adding
a number to a whole row of the weight adds a constant to that row's output. With the norm's weight `g` and bias `h`,

    W @ (g * z + h) + b  ==  (W * g + offset[:, None]) @ (z + shift)
    offset = (W @ (h - shift * g) + b) / (C * shift)
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class _Norm(Protocol):
    """An `nn.LayerNorm`, or only its tensors."""

    @property
    def weight(self) -> Tensor | None: ...
    @property
    def bias(self) -> Tensor | None: ...


class _Projection(Protocol):
    """An `nn.Linear`, or only its tensors."""

    @property
    def weight(self) -> Tensor: ...
    @property
    def bias(self) -> Tensor | None: ...


class FoldedProjections(NamedTuple):
    """The keys are `layer_norm(features, norm_weight, norm_bias) @ key.T`, and the values likewise."""

    norm_weight: Tensor  # [C]
    norm_bias: Tensor  # [C]
    key: Tensor  # [E, C]
    value: Tensor  # [E, C]


def fold_projections(norm: _Norm, key: _Projection, value: _Projection) -> FoldedProjections:
    """Read these unmodified layers. Gradients flow back to their parameters."""
    channels = key.weight.shape[1]
    norm_weight = key.weight.new_ones(channels) if norm.weight is None else norm.weight
    norm_bias = key.weight.new_zeros(channels) if norm.bias is None else norm.bias
    if key.bias is None and value.bias is None:
        return FoldedProjections(norm_weight, norm_bias, key.weight, value.weight)

    # A power of two is exact in any dtype. Near C ** -0.5, neither the shift nor the offset swamps what it is added to.
    shift = 2.0 ** -(channels.bit_length() // 2)
    weight = torch.cat([key.weight, value.weight])
    bias = torch.cat([_bias_or_zeros(key), _bias_or_zeros(value)])
    share = 1 / (channels * shift)
    offset = torch.addmv(bias, weight, norm_bias.sub(norm_weight, alpha=shift), beta=share, alpha=share)
    folded = torch.addcmul(offset[:, None], weight, norm_weight)
    folded_key, folded_value = folded.split([len(key.weight), len(value.weight)])
    return FoldedProjections(weight.new_ones(channels), weight.new_full([channels], shift), folded_key, folded_value)


def _bias_or_zeros(layer: _Projection) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
