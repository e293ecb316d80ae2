"""A decoder for CPUs: an MLP on each slot and position, so that training can decode a sample of the pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.toolkit import Linear, MixtureDecoder, is_unmodified_linear, position_grid


class _Weights(NamedTuple):
    slot_weight: Tensor
    slot_bias: Tensor
    offset_weight: Tensor
    hidden_weight: Tensor
    hidden_bias: Tensor
    readout_weight: Tensor
    readout_bias: Tensor


class PixelDecoder(MixtureDecoder):
    """Each slot predicts a centre and a scale, and positions are taken relative to those.

    So a shape that was learned in one place is known in all. Masks start as blobs around the centres, and targets as
    nearly flat within a slot.

    Args:
        dim: the width of a slot.
        size: the side of a frame.
        channels: of the decoded image.
        hidden: the width of the MLP.
    """

    def __init__(self, dim: int, size: int, channels: int, hidden: int) -> None:
        super().__init__(dim, size, channels)
        self.widths = [2, 1, channels, hidden]  # a slot's centre, log scale, flat colour and code
        self.from_slot = Linear(dim, sum(self.widths), init="lecun")
        self.from_offset = Linear(2, hidden, bias=False, init="lecun")
        self.hidden = Linear(hidden, hidden, init="lecun")
        self.readout = Linear(hidden, 1 + channels, init="lecun")

    def has_unmodified_layers(self) -> bool:
        with_bias = all(is_unmodified_linear(layer, bias=True) for layer in (self.from_slot, self.hidden, self.readout))
        return with_bias and is_unmodified_linear(self.from_offset, bias=False)

    def call_layers(self, slots: Tensor) -> Tensor:
        return self._at(slots, self._every_pixel(slots), None)

    def shared(self) -> list[Tensor]:
        weights = _Weights(
            slot_weight=self.from_slot.weight,
            slot_bias=self.from_slot.bias,
            offset_weight=self.from_offset.weight,
            hidden_weight=self.hidden.weight,
            hidden_bias=self.hidden.bias,
            readout_weight=self.readout.weight,
            readout_bias=self.readout.bias,
        )
        return list(weights)

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        return self._at(slots, self._every_pixel(slots), _Weights(*shared))[:, :outputs]

    def at(self, slots: Tensor, points: Tensor) -> Tensor:
        """Slots [..., N, D] at `points` [..., P, 2], (row, column) from -1 to 1: [..., N, 1 + channels, P]."""
        weights = _Weights(*self.shared()) if self.reads_weights() else None
        return self._at(slots, points, weights)

    def _every_pixel(self, slots: Tensor) -> Tensor:
        return position_grid(self.size, slots.device).flatten(0, 1).to(slots.dtype)

    def _at(self, slots: Tensor, points: Tensor, weights: _Weights | None) -> Tensor:
        """With no `weights`, it calls the layers."""
        if weights is None:
            from_slot = self.from_slot(slots)
        else:
            from_slot = functional.linear(slots, weights.slot_weight, weights.slot_bias)
        # Points come last, so that the many operations on two or three channels run along them.
        centre, log_scale, flat, code = from_slot[..., None].split(self.widths, dim=-2)
        from_centre = points.mT.contiguous().unsqueeze(-3) - 0.3 * centre
        scale = 3 * (0.3 * log_scale).exp()
        offset = from_centre * scale
        decoded = self._mlp(code.flatten(0, -3), offset.flatten(0, -3), weights)
        shape, detail = decoded.unflatten(0, slots.shape[:-1]).split([1, self.channels], dim=-2)
        logit = shape - offset.square().sum(dim=-2, keepdim=True)
        colour = 0.3 + 0.3 * flat + 0.1 * detail
        return torch.cat([logit, colour], dim=-2)

    def _mlp(self, code: Tensor, offset: Tensor, weights: _Weights | None) -> Tensor:
        """From each slot's code, [S, hidden, 1], and offsets, [S, 2, P], to [S, 1 + channels, P]."""
        if weights is None:
            hidden = 3 * self.from_offset(offset.mT) + code.mT
            return self.readout(self.hidden(hidden.relu()).relu()).mT
        hidden = _pointwise(3 * weights.offset_weight, code, offset)
        hidden = _pointwise(weights.hidden_weight, weights.hidden_bias[:, None], hidden.relu_())
        return _pointwise(weights.readout_weight, weights.readout_bias[:, None], hidden.relu_())


def _pointwise(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """A linear layer over the channels of [slots, channels, P]."""
    return torch.baddbmm(bias, weight.expand(len(x), -1, -1), x)
