"""Colours for slots."""

import colorsys

import torch
from torch import Tensor

_GOLDEN = 0.618034


def palette(count: int, background: int | None = 0) -> Tensor:
    """A colour for each slot, uint8 [count, 3]. Near slots get distant hues, and slot `background` is dark grey."""
    hues = [colorsys.hsv_to_rgb(slot * _GOLDEN % 1, 0.85 - 0.3 * (slot // 8 % 2), 1) for slot in range(count)]
    colours = (255 * torch.tensor(hues)).to(torch.uint8)
    if background is not None:
        colours[background] = 32
    return colours


def filmstrip(*rows: Tensor) -> Tensor:
    """One picture [3, height, width] in [0, 1], from clips that are each [T, 1 or 3, H, W], or labels [T, H, W]."""
    strips = []
    for row in rows:
        frames = _coloured(row.cpu()) if row.ndim == 3 else row.cpu().float()
        strips.append(torch.cat(frames.expand(-1, 3, -1, -1).unbind(), dim=2))
    return torch.cat(strips, dim=1).clamp(0, 1)


def _coloured(labels: Tensor) -> Tensor:
    colours = palette(int(labels.max()) + 1)
    return colours[labels.long()].movedim(3, 1) / 255
