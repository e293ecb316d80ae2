"""Tracking a video of any length and shape, a few frames at a time."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from statm_models.data.video import Frame, resize_frames
from statm_models.tracking.tracker import Tracker, TrackerConfig, Tracks

_CHUNK_FRAMES = 8
_CHUNK_PIXELS = 1 << 24


def track_frames(
    model: Tracker[TrackerConfig], frames: Iterator[Frame], conditioning: Mapping[str, Tensor], attention: bool = False
) -> Iterator[tuple[list[Frame], Tracks]]:
    """Each chunk of `frames` with its tracks, which are a batch of one clip.

    Args:
        conditioning: the model's keywords for the first frame, such as `boxes`.
        attention: whether the tracks hold the corrector's attention.
    """
    size = model.config.size
    device = next(model.parameters()).device
    state = None
    for first in frames:
        _, height, width = first.pixels.shape
        more_frames = min(_CHUNK_FRAMES - 1, _CHUNK_PIXELS // (height * width))
        chunk = [first, *islice(frames, more_frames)]
        resized = torch.cat([resize_frames(frame.pixels[None], size, size) for frame in chunk])
        clip = resized.to(device)[None] / 255
        start = conditioning if state is None else {}
        tracks = model.track(
            clip, start.get("boxes"), masks=start.get("masks"), state=state, return_attention=attention
        )
        state = tracks.state
        yield chunk, tracks


def enlarged_labels(masks: Tensor, height: int, width: int) -> Tensor:
    """The argmax of masks [N, size, size] at the video's size, one mask at a time, as frames may be huge."""
    best = masks.new_full((height, width), -1)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for slot in masks.max(dim=0).indices.unique().tolist():
        mask = functional.interpolate(masks[None, slot, None], (height, width), mode="bilinear")[0, 0]
        labels.masked_fill_(mask > best, slot)
        torch.maximum(best, mask, out=best)
    return labels
