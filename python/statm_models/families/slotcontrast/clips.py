"""SlotContrast's training examples: clips that come as cached features where there are some, and else as pixels."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statm_models.backbone.feature_cache import FeatureCache
from statm_models.data.annotated.splits import annotated_split
from statm_models.data.clip import Clip
from statm_models.data.frame_cache import each_in_threads, video_digest
from statm_models.data.video import model_frames
from statm_models.training.task import Examples


class ClipBatch(NamedTuple):
    """B clips. Each is a row of `features` or else of `video`, and both keep the batch's order."""

    is_cached: Sequence[bool]  # [B]
    features: Tensor | None  # [cached, T, P, F]
    video: Tensor | None  # [B - cached, T, 3, size, size]
    entries: Sequence[Path]  # where the features of each row of `video` belong; empty without a cache
    counted: Tensor  # bool [B, T]; False for frames that only pad
    first_video: Tensor  # [T, 3, size, size], for pictures


class _Example(NamedTuple):
    video: Tensor
    counted: Tensor
    entry: Path | None
    features: Tensor | None


class Clips(Examples[_Example]):
    """The examples of `windows`, each mirrored with the chance `flip`, and looked up in `cache`."""

    def __init__(self, windows: Examples[dict[str, Tensor]], flip: float, cache: FeatureCache | None) -> None:
        self.description = windows.description
        self.fingerprint = windows.fingerprint
        self.content = windows.content
        self._windows = windows
        self._flip = flip
        self._cache = cache

    def __len__(self) -> int:
        return len(self._windows)

    def example(self, index: int, rng: np.random.Generator) -> _Example:
        window = self._windows.example(index, rng)
        video = window["video"].flip(-1) if rng.random() < self._flip else window["video"]
        if self._cache is None:
            return _Example(video, window["counted"], entry=None, features=None)
        entry = self._cache.entry(video)
        return _Example(video, window["counted"], entry, self._cache.read(entry))

    def collate(self, examples: list[_Example]) -> ClipBatch:
        cached = [example.features for example in examples if example.features is not None]
        others = [example for example in examples if example.features is None]
        return ClipBatch(
            is_cached=[example.features is not None for example in examples],
            features=torch.stack(cached) if cached else None,
            video=torch.stack([example.video for example in others]) if others else None,
            entries=[example.entry for example in others if example.entry is not None],
            counted=torch.stack([example.counted for example in examples]),
            first_video=examples[0].video,
        )


class SquareCrops(Examples[dict[str, Tensor]]):
    """An example is a window of an annotated data set's video, cut to a random square as large as the frames allow."""

    def __init__(self, data: str, size: int, frames: int) -> None:
        description, self._videos = annotated_split(data, "train")
        self.description = f"{description}, {len(self._videos):,} videos"
        self.fingerprint = repr([(video.name, len(video.frames)) for video in self._videos])
        digests = each_in_threads(lambda video: video_digest(video.frames[0].parent, video.frames), self._videos)
        self.content = hashlib.sha256("".join(digests).encode()).hexdigest()
        self._size = size
        self._frames = frames

    def __len__(self) -> int:
        return len(self._videos)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        video = self._videos[index]
        start = self._frames * int(rng.integers(max(len(video.frames) // self._frames, 1)))
        pixels = torch.stack([frame.pixels for frame in video.iter_frames(start, start + self._frames)])
        height, width = pixels.shape[2:]
        side = min(height, width)
        top, left = rng.integers([height - side + 1, width - side + 1]).tolist()
        square = pixels[..., top : top + side, left : left + side]
        resized = model_frames(square, self._size, "bicubic")
        clip = Clip(resized, torch.ones(len(resized), dtype=torch.bool)).padded(self._frames)
        return {"video": clip.video, "counted": clip.counted}
