"""A decoder for CPUs: an MLP on each slot and position, so that training can decode a sample of the pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.image_layers import position_grid
from statm_kernels.initializers import dense
from statm_kernels.mixture import MixtureDecoder


class PixelDecoder(MixtureDecoder):
    """Each slot predicts a centre and a scale, and positions are taken relative to those.

    So a shape that was learned in one place is known in all. Masks start as blobs around the centres, and targets as
    nearly flat within a slot.
    """

    def __init__(self, dim: int, size: int, channels: int, hidden: int) -> None:
        super().__init__(dim, size, channels)
        self.widths = [2, 1, channels, hidden]
        self.from_slot = dense(dim, sum(self.widths))
        self.from_offset = dense(2, hidden, bias=False)
        self.hidden = dense(hidden, hidden)
        self.readout = dense(hidden, 1 + channels)

    def shared(self) -> list[Tensor]:
        return list(self.parameters())

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        points = position_grid(self.size, slots.device).flatten(0, 1).to(slots.dtype)
        return self.at(slots, points, shared)[:, :outputs]

    def at(self, slots: Tensor, points: Tensor, shared: Sequence[Tensor] | None = None) -> Tensor:
        """Slots [..., N, D] at `points` [..., P, 2], (row, column) from -1 to 1: [..., N, 1 + channels, P]."""
        weight, bias, from_offset, *layers = shared or self.shared()
        # Points come last, so that the many operations on two or three channels run along them.
        centre, log_scale, flat, code = functional.linear(slots, weight, bias)[..., None].split(self.widths, dim=-2)
        offset = (points.mT.contiguous().unsqueeze(-3) - 0.3 * centre) * (3 * (0.3 * log_scale).exp())
        hidden = _pointwise(3 * from_offset, code.flatten(0, -3), offset.flatten(0, -3))
        for weight, bias in (layers[:2], layers[2:]):
            hidden = _pointwise(weight, bias[:, None], hidden.relu_())
        shape, detail = hidden.unflatten(0, slots.shape[:-1]).split([1, self.channels], dim=-2)
        logit = shape - offset.square().sum(dim=-2, keepdim=True)
        return torch.cat([logit, 0.3 + 0.3 * flat + 0.1 * detail], dim=-2)


def _pointwise(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """A linear layer over the channels of [slots, channels, P]."""
    return torch.baddbmm(bias, weight.expand(len(x), -1, -1), x)
