"""Several videos as one list of boxes and one of rows. This is the model's only read of the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.util.ragged import offsets_of

# No window or chain reaches from one video's frame numbers to the next's.
_FRAMES_PER_VIDEO = 1 << 32


@dataclass(frozen=True)
class Rows:
    """The pairs of one or more videos, on the host."""

    counts: list[int]  # the rows of each video
    pairs: np.ndarray  # [rows, 2], into all the videos' boxes
    boxes: np.ndarray  # [rows, 2, 4], the person's and the object's
    frame: np.ndarray  # [rows], within its video
    time: np.ndarray  # [rows], the frame, counted on through the videos
    label: np.ndarray  # [rows], the object's class
    score: np.ndarray  # [rows], the confidence in that class


def concatenated(videos: Sequence[Detections], name: str, like: Tensor) -> Tensor:
    """That field of all the videos, with the dtype and device of `like`."""
    parts = [getattr(video, name).to(like, non_blocking=like.is_cuda) for video in videos]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def rows_of(videos: Sequence[Detections], config: STKETConfig) -> Rows:
    """Check each video against the config, and pack their pairs."""
    if not videos or not all(isinstance(video, Detections) for video in videos):
        raise TypeError("videos must be a list of at least one Detections")
    parts = []
    for number, video in enumerate(videos):
        try:
            parts.append(_rows_of_video(video, config))
        except ValueError as error:
            raise ValueError(f"video {number}: {error}") from None
    counts = [len(part.pairs) for part in parts]
    video_of_row = np.arange(len(videos)).repeat(counts)
    first_box = offsets_of(np.array([len(video.boxes) for video in videos]))
    frame = np.concatenate([part.frame for part in parts])
    return Rows(
        counts=counts,
        pairs=np.concatenate([part.pairs for part in parts]) + first_box[video_of_row, None],
        boxes=np.concatenate([part.boxes for part in parts]),
        frame=frame,
        time=frame + _FRAMES_PER_VIDEO * video_of_row,
        label=np.concatenate([part.label for part in parts]),
        score=np.concatenate([part.score for part in parts]),
    )


def expect_video_fits(video: Detections, config: STKETConfig) -> None:
    """Raise a ValueError unless a model of that config can take the video."""
    _rows_of_video(video, config)


def _rows_of_video(video: Detections, config: STKETConfig) -> Rows:
    expect_shape("features", video.features, "KC", (None, config.feature_dim))
    expect_shape("union_features", video.union_features, "RCHW", (None, config.union_channels, None, None))
    pairs = video.pairs.cpu().numpy()
    frames = video.box_frame.cpu().numpy()
    labels = video.labels.cpu().numpy()
    boxes = video.boxes.detach().float().cpu().numpy()
    scores = np.ones(len(boxes)) if video.object_scores is None else video.object_scores.detach().double().cpu().numpy()
    _expect_below("pairs", pairs, len(boxes))
    _expect_below("labels", labels, config.object_classes)
    _expect_below("box_frame", frames, 1 << 31)
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all() and (boxes[:, :2] <= boxes[:, 2:] + 1).all()):
        raise ValueError("boxes must be (x1, y1, x2, y2) with x1 <= x2 and y1 <= y2, and they and the scores finite")
    persons, objects = pairs.T
    frame = frames[objects]
    if (frames[persons] != frame).any() or (np.diff(frame) < 0).any():
        raise ValueError("pairs must join two boxes of one frame, and be ordered by frame")
    return Rows(
        counts=[len(pairs)],
        pairs=pairs,
        boxes=boxes[pairs],
        frame=frame,
        time=frame,
        label=labels[objects],
        score=scores[objects],
    )


def _expect_below(name: str, values: np.ndarray, end: int) -> None:
    if ((values < 0) | (values >= end)).any():
        raise ValueError(f"{name} must lie between 0 and {end - 1}, and span {values.min()} to {values.max()}")
