"""An annotated split as clips of one length, for training and for stored slots."""

import hashlib
from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from statm_models.data.annotated.video import AnnotatedVideo, Split
from statm_models.data.augmentation import random_augmentation
from statm_models.data.clip import Clip, ResizeMode, Videos, window_starts
from statm_models.data.frame_cache import cached_clip, cached_frames, digest_in_name, each_in_threads, video_digest
from statm_models.data.labels import VOID, boxes_of, objects_in
from statm_models.data.video import resize_frames
from statm_models.util.progress import log


class Window(NamedTuple):
    """Where a clip is from."""

    video: int
    start: int


class AnnotatedClips(Videos):
    """An item is a window. Windows cover every frame, so a video's last one may overlap the one before.

    A clip's objects are numbered from 1, the largest in its first frame first. A frame with no mask is all void.

    Args:
        name: of the split, as the user gave it.
        size: the side of the square that frames are squeezed to.
        frames: the length of a window.
        cache: the folder for the squeezed frames. With None, each read decodes its frames.
        padded: whether a video that is shorter than a window is padded. Otherwise it is named, and left out.
        mode: how frames are squeezed.
    """

    max_objects = 10  # as many as any video of DAVIS has

    def __init__(
        self,
        split: Split,
        name: str,
        size: int,
        frames: int,
        cache: Path | None,
        *,
        padded: bool,
        mode: ResizeMode = "bilinear",
    ) -> None:
        self.frames = frames
        self.videos = [video for video in split.videos if padded or len(video.frames) >= frames]
        if not self.videos:
            longest = max(len(video.frames) for video in split.videos)
            raise ValueError(f"{split.description}: no video has {frames} frames; the longest has {longest}")
        if len(self.videos) < len(split.videos):
            short = [video.name for video in split.videos if len(video.frames) < frames]
            log.warning(f"left out {len(short):,} videos of under {frames} frames: {', '.join(short[:10])}")
        self.windows = [
            Window(number, start)
            for number, video in enumerate(self.videos)
            for start in window_starts(len(video.frames), frames)
        ]
        self._size = size
        self._mode = mode
        self._files = None
        if cache is not None:

            def decode(video: AnnotatedVideo) -> Path:
                return cached_frames(
                    video.frames[0].parent, size, cache, antialias=True, images=video.frames, mode=mode
                )

            self._files = each_in_threads(decode, self.videos)

        lengths = [(video.name, len(video.frames)) for video in self.videos]
        bare = sum(not video.annotated for video in self.videos)
        self.provides = frozenset() if bare else frozenset({"boxes", "labels"})
        self.fingerprint = repr(lengths)
        self.description = f"split {name}, {len(lengths):,} videos, {sum(length for _, length in lengths):,} frames"
        if bare:
            self.description += f", {bare:,} videos without masks"

    def __len__(self) -> int:
        return len(self.windows)

    @cached_property
    def _video_digests(self) -> list[str]:
        """Of each video's frames and masks."""
        if self._files is None:
            frames = [video_digest(video.frames[0].parent, video.frames) for video in self.videos]
        else:
            frames = [digest_in_name(file) for file in self._files]
        both = [digest + video.annotations.digest() for digest, video in zip(frames, self.videos, strict=True)]
        return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in both]

    @property
    def digests(self) -> list[str]:
        """A digest of each window's video."""
        return [self._video_digests[window.video] for window in self.windows]

    @cached_property
    def content(self) -> str:  # type: ignore[override]
        return hashlib.sha256("".join(self._video_digests).encode()).hexdigest()

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        """With "boxes" wanted, the clip starts at an annotated frame: the last that is not after its own start."""
        window = self.windows[index]
        return self._clip(window.video, window.start + start, frames, 1, wanted)

    def read_augmented(self, index: int, frames: int, wanted: Collection[str], rng: np.random.Generator) -> Clip:
        number = self.windows[index].video
        change = random_augmentation(len(self.videos[number].frames), self._size, frames, rng)
        return change.applied(self._clip(number, change.start, frames, change.stride, wanted))

    def _clip(self, number: int, start: int, frames: int, stride: int, wanted: Collection[str]) -> Clip:
        video = self.videos[number]
        if "boxes" in wanted:
            start = video.annotated[max(bisect_right(video.annotated, start) - 1, 0)]
        indices = range(len(video.frames))[start : start + frames * stride : stride]
        if self._files is None:
            decoded = (next(video.iter_frames(index, index + 1)).pixels for index in indices)
            pixels = torch.cat(
                [resize_frames(frame[None], self._size, self._size, mode=self._mode) for frame in decoded]
            )
            clip = Clip(pixels / 255, torch.ones(len(pixels), dtype=torch.bool))
        else:
            clip = cached_clip(self._files[number], start, len(indices), stride)
        if {"boxes", "labels"}.intersection(wanted):
            boxes, labels = self._ground_truth(video, indices)
            clip = clip._replace(boxes=boxes, labels=labels)
        return clip.padded(frames)

    def _ground_truth(self, video: AnnotatedVideo, indices: range) -> tuple[Tensor, Tensor]:
        """The `boxes` and `labels` of a `Clip`. Objects past `max_objects` have labels and no boxes."""
        boxes = torch.zeros(len(indices), self.max_objects, 4)
        labels = torch.full((len(indices), self._size, self._size), VOID, dtype=torch.uint8)
        objects: list[int] = []
        renumbered = torch.arange(VOID + 1, dtype=torch.uint8)
        for row, index in enumerate(indices):
            true = video.labels(index)
            if true is None:
                continue
            areas = true.flatten().bincount().tolist()
            objects += sorted(set(objects_in(true)) - set(objects), key=lambda number: (-areas[number], number))
            renumbered[objects] = torch.arange(1, len(objects) + 1, dtype=torch.uint8)
            boxed = objects[: self.max_objects]
            boxes[row, : len(boxed)] = boxes_of(true, boxed)
            small = functional.interpolate(true[None, None], self._size, mode="nearest-exact")[0, 0]
            labels[row] = renumbered[small.long()]
        return boxes, labels
