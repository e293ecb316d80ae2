"""Spatial broadcast decoders. Each gives, per slot and pixel, a mask logit followed by every target's channels."""

import torch
from torch import Tensor, nn

from statm_kernels.initializers import dense
from statm_models.savi.config import TARGET_CHANNELS, SAViConfig
from statm_models.savi.layers import Conv, PositionEmbedding, TransposedConv, position_grid

_KERNEL = 5


def _target_channels(config: SAViConfig) -> dict[str, int]:
    # Alphabetical, as the published weights number them.
    return {name: TARGET_CHANNELS[name] for name in sorted(config.targets)}


class ConvDecoder(nn.Module):
    """The paper's decoder: each slot is tiled over a small grid, and a CNN grows that to the frame."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        growth = 2 ** config.decoder_strides.count(2)
        if config.size % growth:
            raise ValueError(f"size must be a multiple of {growth}, by which the decoder grows, got {config.size}")
        self.targets = _target_channels(config)
        self.position = PositionEmbedding(config.size // growth, config.dim)
        self.cnn = nn.Sequential()
        channels = config.dim
        for stride in config.decoder_strides:
            conv = (Conv if stride == 1 else TransposedConv)(channels, config.decoder_dim, _KERNEL, stride)
            self.cnn.extend([conv, nn.ReLU()])
            channels = config.decoder_dim
        self.readout = dense(channels, 1 + sum(self.targets.values()))

    def forward(self, slots: Tensor) -> Tensor:
        """[B, T, N, D] to [B, T, N, 1 + channels, size, size]."""
        tiled = self.position(slots.flatten(0, 2)[:, None, None])
        maps = self.cnn(tiled.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.readout(maps).permute(0, 3, 1, 2).unflatten(0, slots.shape[:3])


class PixelDecoder(nn.Module):
    """A decoder for CPUs: an MLP on each slot and position, so that training can decode a sample of the pixels.

    Each slot predicts a centre and a scale, and positions are taken relative to those, so a shape that was learned in
    one place is known in all. Masks start as blobs around the centres, and targets as nearly flat within a slot.
    """

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.size, self.targets = config.size, _target_channels(config)
        channels = sum(self.targets.values())
        self.widths = [2, 1, channels, config.decoder_dim]
        self.from_slot = dense(config.dim, sum(self.widths))
        self.from_offset = dense(2, config.decoder_dim, bias=False)
        self.hidden = dense(config.decoder_dim, config.decoder_dim)
        self.readout = dense(config.decoder_dim, 1 + channels)

    def forward(self, slots: Tensor) -> Tensor:
        """[B, T, N, D] to [B, T, N, 1 + channels, size, size]."""
        points = position_grid(self.size, slots.device).flatten(0, 1).to(slots.dtype)
        return self.at(slots, points.expand(*slots.shape[:2], -1, -1)).unflatten(-1, (self.size, self.size))

    def at(self, slots: Tensor, points: Tensor) -> Tensor:
        """Decode only `points` [B, T, P, 2], (row, column) from -1 to 1: [B, T, N, 1 + channels, P]."""
        # Points come last, so that the many operations on two or three channels run along them.
        centre, log_scale, flat, code = self.from_slot(slots)[..., None].split(self.widths, dim=3)
        offset = (points.mT.contiguous()[:, :, None] - 0.3 * centre) * (3 * (0.3 * log_scale).exp())
        hidden = _pointwise(3 * self.from_offset.weight, code.flatten(0, 2), offset.flatten(0, 2))
        for layer in (self.hidden, self.readout):
            hidden = _pointwise(layer.weight, layer.bias[:, None], hidden.relu_())
        shape, detail = hidden.unflatten(0, slots.shape[:3]).split([1, flat.shape[3]], dim=3)
        logit = shape - offset.square().sum(dim=3, keepdim=True)
        return torch.cat([logit, 0.3 + 0.3 * flat + 0.1 * detail], dim=3)


def _pointwise(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """A linear layer over the channels of [slots, channels, P]."""
    return torch.baddbmm(bias, weight.expand(len(x), -1, -1), x)
