"""The two passes over a video, each in bounded memory: one fits the model, and one tracks and writes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
from rich.markup import escape
from torch import Tensor

from statm_models.data.inputs_to_segment import NamedVideo
from statm_models.data.video import Frame
from statm_models.families.discovery.model import Discovery
from statm_models.tracking.outputs import Destination, segmentation_writer
from statm_models.util.progress import with_progress

Item = TypeVar("Item")

# A longer video is fitted on at least half so many frames.
MAX_SAMPLED_FRAMES = 40


class Sample(NamedTuple):
    """What the first pass learns, and the second need not compute again."""

    frames: int | None  # in the whole video
    features: Mapping[int, Tensor]  # of the sampled frames, by their index


def evenly_spaced(items: Iterable[Item], limit: int) -> tuple[dict[int, Item], int]:
    """At most `limit` items by their index, at equal steps, and how many there were in all.

    A file's header may not tell its length, so the step doubles whenever too many are held.
    """
    kept: dict[int, Item] = {}
    step = 1
    count = 0
    for count, item in enumerate(items, start=1):
        if (count - 1) % step == 0:
            kept[count - 1] = item
        if len(kept) > limit:
            step *= 2
            kept = {index: held for index, held in kept.items() if index % step == 0}
    return kept, count


def fit_to_video(model: Discovery, video: NamedVideo) -> Sample:
    """Fit the model to frames from all over the video."""
    resized = (model.encoder.resize(frame.pixels) for frame in with_progress(video.iter_frames(), "Reading", None))
    kept, frames = evenly_spaced(resized, MAX_SAMPLED_FRAMES)
    features = torch.stack([model.encode(pixels) for pixels in with_progress(kept.values(), "Fitting", len(kept))])
    model.fit(features)
    return Sample(frames, dict(zip(kept, features, strict=True)))


def frames_with_features(model: Discovery, video: NamedVideo, sample: Sample) -> Iterator[tuple[Frame, Tensor]]:
    """Every frame of the video, with its features."""
    frames = with_progress(video.iter_frames(), f"Tracking {escape(video.name)}", sample.frames)
    for index, frame in enumerate(frames):
        yield frame, sample.features[index] if index in sample.features else model.encode(frame.pixels)


def track_video(
    model: Discovery, video: NamedVideo, to: Destination, *, attention: bool, sample: Sample | None = None
) -> dict[str, object]:
    """Write the video's masks, overlay and slots, and return its summary."""
    sample = sample or Sample(video.count_frames(), {})
    state = None
    with segmentation_writer(to, model.config.slots) as writer:
        for frame, features in frames_with_features(model, video, sample):
            output = model.step(frame.pixels, features, state)
            state = output.state
            writer.add_frame(frame, output.labels)
            writer.extend("slots", output.slots[None])
            if attention:
                writer.extend("attention", output.attention[None])
        return writer.summarize(boxes=None, capacity=model.config.capacity)
