"""A split's scenes: from a user's own detections, or from Action Genome through the detector and a cache."""

import hashlib
import os
import random
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from statm_models.data.action_genome import Annotated, expect_frames, is_action_genome, read_frames, read_split
from statm_models.data.action_genome_names import OBJECTS, PREDICATES
from statm_models.families.stket.config import UNION_SIDE, STKETConfig
from statm_models.families.stket.detector_file import load_detector
from statm_models.families.stket.protocols import Given, in_sequence, observe
from statm_models.families.stket.scene import FORMAT_VERSION, Scene, read_scene, write_scene
from statm_models.util.files import content_digest, existing
from statm_models.util.progress import log, with_progress

if TYPE_CHECKING:
    from statm_models.families.stket.detector import Detector

DetectorFile = str | os.PathLike[str] | None

# A guess, for the disk cost of SGDet. It is stated as one.
_DETECTIONS_PER_FRAME = 10
# A pair's union feature in float16; and a box's feature, class scores and coordinates in float32.
_BYTES_PER_PAIR = 2 * 1024 * UNION_SIDE**2
_BYTES_PER_BOX = 4 * (2048 + 48)


class Split(ABC):
    """The videos of one split, as scenes."""

    names: list[str]
    description: str
    fingerprint: str

    @abstractmethod
    def files(self, indices: Sequence[int], training: bool) -> list[Path]:
        """A file for each of those videos, which `read_scene` reads."""

    @abstractmethod
    def scene(self, index: int) -> Scene:
        """That video's scene as it is at test time."""

    @abstractmethod
    def content(self) -> str:
        """A digest of all the bytes that the scenes are made from."""


def open_split(
    data: str, split: str, config: STKETConfig, detector: DetectorFile, cache: Path | None, device: torch.device
) -> Split:
    """That split of the folder `data`, whichever of the two kinds it is."""
    root = existing(data)
    if is_action_genome(root):
        return ActionGenome(root, split, config, detector, cache, device)
    return OwnDetections(root, split, config)


class OwnDetections(Split):
    """A user's files, SPLIT/*.npz."""

    def __init__(self, root: Path, split: str, config: STKETConfig) -> None:
        self._config = config
        self._files = sorted(file for file in (root / split).glob("*.npz") if not file.name.startswith("."))
        if not self._files:
            raise ValueError(f"{root}: holds neither Action Genome's annotations nor detections as {split}/*.npz")
        self.names = [file.stem for file in self._files]
        self.description = f"detections {split}, {len(self._files):,} videos"
        self.fingerprint = repr([(file.name, file.stat().st_size) for file in self._files])

    def files(self, indices: Sequence[int], training: bool) -> list[Path]:
        return [self._files[index] for index in indices]

    def scene(self, index: int) -> Scene:
        return read_scene(self._files[index], self._config)

    def content(self) -> str:
        return content_digest(self._files)


def expect_detector_fits(config: STKETConfig) -> None:
    """Raise unless the model takes features and classes of the published detector's sizes."""
    if (config.feature_dim, config.union_channels, config.object_classes) != (2048, 1024, len(OBJECTS) + 1):
        raise ValueError("the detector gives feature_dim=2048, union_channels=1024 and object_classes=37")


class ActionGenome(Split):
    """Annotated frames, which go through the detector when first needed. With a `cache`, only once."""

    def __init__(
        self,
        root: Path,
        split: str,
        config: STKETConfig,
        detector: DetectorFile,
        cache: Path | None,
        device: torch.device,
    ) -> None:
        if detector is None:
            raise ValueError("Action Genome needs the detector's weights; give faster_rcnn_ag.pth as the detector")
        expect_detector_fits(config)
        if sum(config.predicates) != len(PREDICATES):
            raise ValueError(f"Action Genome has {len(PREDICATES)} predicates, and the model {sum(config.predicates)}")
        self._config = config
        self._weights = existing(detector)
        self._cache = cache
        self._device = device
        self._videos = read_split(root, split, drop_small=config.protocol != "predcls")
        if not self._videos:
            raise ValueError(f"{root}: has no usable video in its {split} split")
        for video in with_progress(self._videos, "Checking the frames", len(self._videos)):
            expect_frames(video)
        with self._weights.open("rb") as file:
            self._digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.names = [video.name for video in self._videos]
        self.description = f"Action Genome {split}, {len(self._videos):,} videos"
        self.fingerprint = repr([self._key(video, training=True) for video in self._videos])

    def scene(self, index: int) -> Scene:
        if self._cache is None:
            return self._observed(self._videos[index], training=False)
        return read_scene(self._cached(index, training=False), self._config)

    def content(self) -> str:
        return hashlib.sha256(repr((self.fingerprint, self._frame_digests)).encode()).hexdigest()

    def files(self, indices: Sequence[int], training: bool) -> list[Path]:
        assert self._cache is not None
        missing = [index for index in indices if not self._path(index, training).exists()]
        if missing:
            self._cache.mkdir(parents=True, exist_ok=True)
            cost = sum(self._bytes(self._videos[index], training) for index in missing)
            free = shutil.disk_usage(self._cache).free
            claim = f"detector features of {len(missing):,} videos will take about {cost / 1e9:.3g} GB in {self._cache}"
            if self._config.protocol == "sgdet":
                claim += f", at {_DETECTIONS_PER_FRAME} detections a frame"
            if cost > free:
                raise OSError(f"{claim}, which has {free / 1e9:.3g} GB free; choose another cache")
            log.info(claim)
            random.SystemRandom().shuffle(missing)  # so that ranks, each in an order of its own, share the work
            for index in with_progress(missing, "Detecting", len(missing)):
                self._cached(index, training)
        return [self._path(index, training) for index in indices]

    @cached_property
    def _frame_digests(self) -> list[str]:
        videos = with_progress(self._videos, "Hashing the frames", len(self._videos))
        return [content_digest(video.frames) for video in videos]

    @cached_property
    def _detector(self) -> "Detector":
        return load_detector(self._weights).to(self._device)

    def _key(self, video: Annotated, training: bool) -> str:
        """Of all but the frames' content. Runs store a digest of these keys, so they must not change."""
        config = self._config
        mode = config.protocol, training or config.protocol == "predcls", config.short_side, FORMAT_VERSION
        arrays = b"".join(x.tobytes() for x in video.truth if x is not None)
        source = repr((mode, self._digest, [frame.name for frame in video.frames]))
        return hashlib.sha256(source.encode() + arrays).hexdigest()[:16]

    def _path(self, index: int, training: bool) -> Path:
        assert self._cache is not None
        video = self._videos[index]
        source = repr((self._key(video, training), self._frame_digests[index], video.sizes))
        return self._cache / f"{video.name}-{hashlib.sha256(source.encode()).hexdigest()[:16]}.npz"

    def _cached(self, index: int, training: bool) -> Path:
        if not (path := self._path(index, training)).exists():
            write_scene(self._observed(self._videos[index], training), path)
        return path

    def _observed(self, video: Annotated, training: bool) -> Scene:
        truth = video.truth
        config = self._config
        givens = (
            Given(truth.boxes[truth.box_frame == t], truth.labels[truth.box_frame == t])
            for t in range(len(video.frames))
        )
        frames = (
            observe(self._detector, frame, given, config.protocol, training, config.short_side)
            for frame, given in zip(read_frames(video), givens, strict=True)
        )
        return Scene(in_sequence(frames), truth, aligned=training or config.protocol != "sgdet")

    def _bytes(self, video: Annotated, training: bool) -> int:
        """About how large the video's cached file is."""
        per_frame = np.bincount(video.truth.box_frame)
        protocol = self._config.protocol
        boxes = per_frame + _DETECTIONS_PER_FRAME * (protocol == "sgdet")
        tested = {"predcls": per_frame - 1, "sgcls": per_frame * (per_frame - 1) // 2, "sgdet": boxes - per_frame}
        pairs = per_frame - 1 if training else tested[protocol]
        return int(_BYTES_PER_PAIR * pairs.sum() + _BYTES_PER_BOX * boxes.sum())
