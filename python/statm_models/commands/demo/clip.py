"""The demo on the user's clip: track all its frames as `statm segment` does, and keep enough of them to show."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from statm_models.commands.demo.result import Result
from statm_models.data.video import iter_frames, resize_frames
from statm_models.families.savi.model import SAVi
from statm_models.tracking.streaming import enlarged_labels, track_frames
from statm_models.tracking.tracker import Tracks

_MAX_FRAMES = 200
_LONG_SIDE = 256
_MIN_SECONDS_PER_FRAME = 0.08
_MAX_SECONDS_PER_FRAME = 0.15


class _Shown(NamedTuple):
    pixels: Tensor  # uint8 [3, height, width]
    seconds: float
    tracks: Tracks  # of this frame alone


def segment_clip(model: SAVi, path: Path) -> Result:
    """Evenly spaced frames from the whole clip with their masks, in constant memory."""
    sampled: list[_Shown] = []
    stride = 1
    total = 0
    for frames, tracks in track_frames(model, iter_frames(path), conditioning={}):
        for index, frame in enumerate(frames):
            if total % stride == 0:
                alone = tracks._replace(slots=tracks.slots[:, index, None])
                sampled.append(_Shown(_shrunk(frame.pixels), frame.seconds or 0.0, alone))
            if len(sampled) > _MAX_FRAMES:
                sampled = sampled[::2]
                stride *= 2
            total += 1

    video = torch.stack([shown.pixels for shown in sampled])
    height, width = video.shape[2:]
    labels = torch.stack([enlarged_labels(model.masks(shown.tracks)[0, 0], height, width) for shown in sampled]).cpu()
    gap = (sampled[-1].seconds - sampled[0].seconds) / max(len(sampled) - 1, 1)
    summary = (
        f"{len(labels.unique())} of {model.config.slots} slots are in use in the {len(sampled)} frames shown, "
        f"of {total:,}; with no true masks, there is no score"
    )
    return Result(summary, video[None], labels[None], min(max(gap, _MIN_SECONDS_PER_FRAME), _MAX_SECONDS_PER_FRAME))


def _shrunk(pixels: Tensor) -> Tensor:
    sides = pixels.shape[1:]
    height, width = (max(round(side * _LONG_SIDE / max(sides)), 1) for side in sides)
    return resize_frames(pixels[None], height, width)[0]
