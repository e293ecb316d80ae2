"""Several videos as one list of boxes and one of rows. This is the model's only read of the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.util.indexing import offsets_of

# No window or chain reaches from one video's frame numbers to the next's.
_FRAMES_PER_VIDEO = 1 << 32


@dataclass(frozen=True)
class Rows:
    """On the host; one entry for each row, but for `counts`."""

    counts: list[int]  # the rows of each video
    pairs: np.ndarray  # into all the videos' boxes
    boxes: np.ndarray  # [rows, 2, 4]
    frame: np.ndarray
    time: np.ndarray  # the frame, counted on through the videos
    label: np.ndarray  # of the object
    score: np.ndarray


def joined(videos: Sequence[Detections], name: str, like: Tensor) -> Tensor:
    parts = [getattr(video, name).to(like, non_blocking=like.is_cuda) for video in videos]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def rows_of(videos: Sequence[Detections], config: STKETConfig) -> Rows:
    if not videos or not all(isinstance(video, Detections) for video in videos):
        raise TypeError("videos must be a list of at least one Detections")
    found = []
    for number, video in enumerate(videos):
        try:
            found.append(_checked(video, config))
        except ValueError as error:
            raise ValueError(f"video {number}: {error}") from None
    pairs, *per_row = zip(*found, strict=True)
    counts, starts = [len(each) for each in pairs], offsets_of(np.array([len(video.boxes) for video in videos]))
    owner = np.arange(len(videos)).repeat(counts)
    boxes, frame, label, score = map(np.concatenate, per_row)
    time = frame + _FRAMES_PER_VIDEO * owner
    return Rows(counts, np.concatenate(pairs) + starts[owner, None], boxes, frame, time, label, score)


def expect_video_fits(video: Detections, config: STKETConfig) -> None:
    _checked(video, config)


def _checked(video: Detections, config: STKETConfig) -> tuple[np.ndarray, ...]:
    expect_shape("features", video.features, "KC", (None, config.feature_dim))
    expect_shape("union_features", video.union_features, "RCHW", (None, config.union_channels, None, None))
    pairs, frames, labels = (x.cpu().numpy() for x in (video.pairs, video.box_frame, video.labels))
    boxes = video.boxes.detach().float().cpu().numpy()
    scores = np.ones(len(boxes)) if video.object_scores is None else video.object_scores.detach().double().cpu().numpy()
    limits = {"pairs": (pairs, len(boxes)), "labels": (labels, config.object_classes), "box_frame": (frames, 1 << 31)}
    for name, (values, end) in limits.items():
        if ((values < 0) | (values >= end)).any():
            raise ValueError(f"{name} must lie between 0 and {end - 1}, and span {values.min()} to {values.max()}")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, :2] <= boxes[:, 2:] + 1).all()):
        raise ValueError("boxes must be (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2, and they and the scores finite")
    persons, objects = pairs.T
    if (frames[persons] != frames[objects]).any() or (np.diff(frames[objects]) < 0).any():
        raise ValueError("pairs must join two boxes of one frame, and be ordered by frame")
    return pairs, boxes[pairs], frames[objects], labels[objects], scores[objects]
