"""A user's clip, of any length and shape, made small enough to fit and to show."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from statm_models.data.video import iter_frames, squeezed

_MAX_FRAMES = 200
_LONG_SIDE = 256
_SECONDS_PER_FRAME = (0.08, 0.15)
# Differences of hue below this are taken for noise, and those above count about equally.
_HUE_KNEE = 0.07
_BRIGHTNESS_WEIGHT = 0.35
_LEAST_DEVIATION = 0.06


class Thinned(NamedTuple):
    video: Tensor  # uint8 [T, 3, height, width]
    total_frames: int
    seconds_per_frame: float


def read_thinned(path: Path) -> Thinned:
    """Evenly spaced frames from the whole clip, read in constant memory."""
    kept: list[Tensor] = []
    times: list[float] = []
    stride = total = 1
    for total, frame in enumerate(iter_frames(path), 1):
        if (total - 1) % stride:
            continue
        sides = frame.pixels.shape[1:]
        height, width = (max(round(side * _LONG_SIDE / max(sides)), 1) for side in sides)
        kept.append(squeezed(frame.pixels[None], height, width)[0])
        times.append(frame.seconds or 0.0)
        if len(kept) > _MAX_FRAMES:
            kept, times, stride = kept[::2], times[::2], 2 * stride
    shortest, longest = _SECONDS_PER_FRAME
    gap = (times[-1] - times[0]) / max(len(times) - 1, 1)
    return Thinned(torch.stack(kept), total, min(max(gap, shortest), longest))


def emphasize_hue(frames: Tensor) -> Tensor:
    """Recolour [T, 3, height, width] in [0, 1], so that slots divide it by material and not into light and shade."""
    brightness = frames.mean(dim=1, keepdim=True)
    hue = (frames - brightness) / (brightness + 0.2)
    hue = hue - hue.transpose(0, 1).flatten(1).quantile(0.5, dim=1)[:, None, None]
    strength = hue.square().sum(dim=1, keepdim=True)
    centred = _BRIGHTNESS_WEIGHT * (brightness - brightness.mean()) + 0.4 * hue * strength.sqrt() / (
        strength + _HUE_KNEE**2
    )
    # A grey or dim clip has little left, and would fit in one slot.
    gain = (_LEAST_DEVIATION / (centred.std() + 1e-3)).clamp(min=1)
    return (0.35 + gain * centred).clamp(0, 1)
