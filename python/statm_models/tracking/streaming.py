"""Tracking a video of any length and shape, a few frames at a time."""

from collections.abc import Iterator, Mapping
from itertools import islice

import torch
from torch import Tensor
from torch.nn import functional

from statm_models.data.video import Frame, model_frames
from statm_models.tracking.inputs import Conditioning
from statm_models.tracking.tracker import State, Tracker, TrackerConfig, Tracks

_CHUNK_FRAMES = 8
_CHUNK_PIXELS = 1 << 24
# Of all the masks that are enlarged at once.
_ENLARGED_PIXELS = 1 << 23


def track_frames(
    model: Tracker[TrackerConfig],
    frames: Iterator[Frame],
    conditioning: Mapping[int, Conditioning],
    attention: bool = False,
) -> Iterator[tuple[list[Frame], Tracks]]:
    """Each chunk of `frames` with its tracks, which are a batch of one clip.

    Args:
        conditioning: the boxes or masks of the objects that enter, by the frame's index.
        attention: whether the tracks hold the corrector's attention.
    """
    size = model.config.size
    device = next(model.parameters()).device
    state = None
    done = 0
    for first in frames:
        _, height, width = first.pixels.shape
        more_frames = min(_CHUNK_FRAMES - 1, _CHUNK_PIXELS // (height * width))
        before_entrances = [frame - done - 1 for frame in conditioning if frame > done]
        chunk = [first, *islice(frames, min([more_frames, *before_entrances]))]
        resized = [model_frames(frame.pixels[None], size, model.resize_mode) for frame in chunk]
        clip = torch.cat(resized).to(device)[None]
        entering = conditioning.get(done, {})
        if state is None:
            tracks = model.track(clip, **entering, return_attention=attention, check_range=False)
        else:
            state = _with_objects(model, state, clip, entering) if entering else state
            tracks = model.track(clip, state=state, return_attention=attention, check_range=False)
        state = tracks.state
        done += len(chunk)
        yield chunk, tracks


def _with_objects(model: Tracker[TrackerConfig], state: State, clip: Tensor, entering: Conditioning) -> State:
    """Start the slots of objects that enter. Until now they were copies of the background's."""
    slots, absent = model.initial_slots(clip, entering.get("boxes"), entering.get("masks"))
    predicted = torch.where(absent[..., None], state.predicted, slots.to(state.predicted.dtype))
    return state._replace(predicted=predicted, absent=state.absent & absent)


def enlarged_labels(masks: Tensor, height: int, width: int) -> Tensor:
    """The argmax of masks [N, rows, columns] once enlarged bilinearly: uint8 [height, width].

    A few masks are enlarged at a time, as frames may be huge.
    """
    masks = masks.float()
    best = masks.new_full((height, width), -torch.inf)
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for slots in _contenders(masks).split(max(_ENLARGED_PIXELS // (height * width), 1)):
        enlarged = functional.interpolate(masks[None, slots], (height, width), mode="bilinear")[0]
        for slot, mask in zip(slots.tolist(), enlarged, strict=True):
            labels.masked_fill_(mask > best, slot)
            torch.maximum(best, mask, out=best)
    return labels


def _contenders(masks: Tensor) -> Tensor:
    """The slots that may win a pixel. One that wins at no point of the grid may still win between four of them."""
    highest = functional.max_pool2d(masks, 2, stride=1, padding=1)
    lowest = -functional.max_pool2d(-masks, 2, stride=1, padding=1)
    may_win = (highest >= lowest.amax(dim=0)).flatten(1).any(dim=1)
    may_win[1:] &= (masks[1:] != masks[0]).flatten(1).any(dim=1)  # an absent slot is a copy of slot 0
    return may_win.nonzero()[:, 0]
