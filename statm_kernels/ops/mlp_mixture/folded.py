"""The mixture with its first and last layers folded, which is exact since both are linear.

The first layer is applied to the slots and to the positions apart, and the two are added. The masks mix the last hidden
layer, so the features are computed once for each patch. The logit's bias cancels in the softmax.

Shapes: F frames, N slots, P patches, H a hidden layer's width, C channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.linear.op import linear


class Layer(NamedTuple):
    """The tensors of a linear layer."""

    weight: Tensor
    bias: Tensor


class Folded(NamedTuple):
    """All that the mixture depends on after its first layer, in one dtype."""

    slot_terms: Tensor  # [F, N, H]
    position_terms: Tensor  # [P, H], with the first layer's bias
    logit_weight: Tensor  # [H]
    output_weight: Tensor  # [C, H]
    last_bias: Tensor  # [C + 1]. Whole, since joining the gradients of its parts would cost a GPU a launch
    hidden: list[Layer]  # all hidden layers but the first

    @property
    def output_bias(self) -> Tensor:
        """[C]."""
        return self.last_bias[:-1]

    def flatten(self) -> list[Tensor]:
        """Autograd follows only a flat list of tensors through a Function."""
        layers = [tensor for layer in self.hidden for tensor in layer]
        return [self.slot_terms, self.position_terms, self.logit_weight, self.output_weight, self.last_bias, *layers]

    @staticmethod
    def unflatten(tensors: Sequence[Tensor]) -> "Folded":
        """The inverse of `flatten`."""
        slot_terms, position_terms, logit_weight, output_weight, last_bias, *rest = tensors
        hidden = [Layer(weight, bias) for weight, bias in zip(rest[::2], rest[1::2], strict=True)]
        return Folded(slot_terms, position_terms, logit_weight, output_weight, last_bias, hidden)


def fold(slots: Tensor, position: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Folded:
    """Apply the first layer, and split the last. The arguments are those of `mlp_mixture`."""
    slot_terms = linear(slots, weights[0])
    dtype = slot_terms.dtype  # autocast's, if that is on
    *hidden, last = (
        Layer(weight.to(dtype), slot_terms.new_zeros(weight.shape[0]) if bias is None else bias.to(dtype))
        for weight, bias in zip(weights[1:], biases[1:], strict=True)
    )
    output_weight, logit_weight = last.weight.split([last.weight.shape[0] - 1, 1])
    return Folded(
        slot_terms=slot_terms,
        position_terms=linear(position, weights[0], biases[0]),
        logit_weight=logit_weight.squeeze(0),
        output_weight=output_weight,
        last_bias=last.bias,
        hidden=hidden,
    )


def mix_folded(folded: Folded, masks_dtype: torch.dtype, with_features: bool) -> tuple[Tensor, ...]:
    """The masks and, if asked for, the features, in torch's own ops: for compilers and second derivatives."""
    x = (folded.slot_terms[:, :, None] + folded.position_terms).relu()
    for layer in folded.hidden:
        x = functional.linear(x, layer.weight, layer.bias).relu()
    masks = (x @ folded.logit_weight).softmax(dim=1, dtype=masks_dtype)
    if not with_features:
        return (masks,)
    mixed = (masks[..., None] * x).sum(dim=1).to(x.dtype)
    return masks, functional.linear(mixed, folded.output_weight, folded.output_bias)
