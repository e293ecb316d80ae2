"""CLEVRER's videos, annotations and masks. Files are found by name, as users name the folders as they like."""

import hashlib
import os
import re
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from statm_models.data.clip import Clip, Videos
from statm_models.data.frame_cache import cached_clip, cached_frames, each_in_threads
from statm_models.data.video import iter_frames, squeezed
from statm_models.util.files import content_digest, json_of

SPLITS = {"train": range(10_000), "validation": range(10_000, 15_000), "test": range(15_000, 20_000)}
FRAMES = 128
_NAME = re.compile(r"(video)_(\d{5})\.mp4|(annotation|proposal)_(\d{5})\.json|(train|val|validation|test)\.json")


class SkippedVideoWarning(UserWarning):
    """A video or its annotation cannot be read, and is left out."""


@lru_cache(4)
def _index(root: Path, modified: int) -> dict[tuple[str, Any], Path]:
    found: dict[tuple[str, Any], Path] = {}
    for folder, folders, names in os.walk(root, followlinks=True):
        deep = len(Path(folder).relative_to(root).parts) > 5
        folders[:] = [] if deep else sorted(name for name in folders if not name.startswith("."))
        for match in filter(None, map(_NAME.fullmatch, names)):
            split = "validation" if match[5] == "val" else match[5]
            key = ("questions", split) if split else (match[1] or match[3], int(match[2] or match[4]))
            found.setdefault(key, Path(folder, match[0]))
    return found


def files_in(root: Path) -> dict[tuple[str, Any], Path]:
    """By ("video", number), ("annotation", number), ("proposal", number) and ("questions", split)."""
    return _index(root.resolve(), root.stat().st_mtime_ns)


def is_clevrer(root: Path) -> bool:
    """Others name their files video_00001.mp4 too, but do not put them in folders of a thousand."""
    files = files_in(root)
    in_thousands = any(re.fullmatch(r"video_\d{5}-\d{5}", file.parent.name) for file in files.values())
    return in_thousands or any(kind in ("annotation", "proposal") for kind, _ in files)


def report_skipped(error: Exception) -> None:
    warnings.warn(f"{error}; that video is left out", SkippedVideoWarning, stacklevel=2)


def part_of(root: Path, kind: str, number: int) -> Path:
    if (file := files_in(root).get((kind, number))) is None:
        raise ValueError(f"{root}: has no {kind}_{number:05}.{'mp4' if kind == 'video' else 'json'}")
    return file


def entrances(root: Path, number: int) -> list[int]:
    """The frames at which an object comes into view."""
    with json_of(part_of(root, "annotation", number)) as annotation:
        frames = annotation["motion_trajectory"]
        shown = [{each["object_id"] for each in frame["objects"] if each["inside_camera_view"]} for frame in frames]
        return [frame for frame, (before, now) in enumerate(pairwise(shown), 1) if now - before]


def true_ids(path: Path, start: int, frames: int, size: int) -> torch.Tensor:
    """1 + the place in its frame's list of the first mask over each pixel. That place is no identity across frames."""
    ids = np.zeros((frames, size, size), np.uint8)
    with json_of(path) as proposal:
        for plane, frame in zip(ids, proposal["frames"][start : start + frames], strict=True):
            for place, each in reversed(list(enumerate(frame["objects"][:255], 1))):
                (height, width), ends = each["mask"]["size"], np.cumsum(_runs(each["mask"]["counts"]))
                rows, columns = (np.arange(size) * side // size for side in (height, width))
                if ends[-1] != height * width:
                    raise ValueError("a mask's runs do not add up to its size")
                plane[ends.searchsorted(rows[:, None] + height * columns, "right") % 2 == 1] = place
    return torch.from_numpy(ids)


def _runs(counts: str) -> list[int]:
    """COCO's compressed run lengths."""
    runs: list[int] = []
    value = shift = 0
    for digit in (ord(character) - 48 for character in counts):
        value, shift = value | (digit & 31) << shift, shift + 5
        if shift > 35:
            raise ValueError("a mask has a run of impossible length")
        if not digit & 32:
            runs.append(value - ((digit & 16) << shift - 4) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


class Clevrer(Videos):
    """Frames are squeezed to `size` with no antialiasing. A `cache` finds unreadable videos at the start."""

    provides = frozenset({"labels"})
    frames = FRAMES
    skips_unreadable = True

    def __init__(self, root: Path, split: str, size: int, cache: Path | None = None) -> None:
        _index.cache_clear()  # the root's time does not show what changed deeper down
        files = files_in(root)
        self.numbers = [number for number in SPLITS.get(split, ()) if ("video", number) in files]
        self._root, self._size, self._cached = root, size, {}
        if cache is not None and self.numbers:
            found = each_in_threads(lambda number: self._cache(files["video", number], cache), self.numbers)
            self._cached = {number: file for number, file in zip(self.numbers, found, strict=True) if file}
            self.numbers = list(self._cached)
        if not self.numbers:
            raise ValueError(
                f"{root}: has no readable CLEVRER video of the split {split!r}; splits are {', '.join(SPLITS)}"
            )
        self.description, self.fingerprint = f"CLEVRER {split}, {len(self):,} videos", repr(self.numbers)

    @cached_property
    def digests(self) -> list[str]:
        """Of each video's file."""
        files = [part_of(self._root, "video", number) for number in self.numbers]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(_digest, files))

    @cached_property
    def content(self) -> str:  # type: ignore[override]
        return hashlib.sha256("".join(self.digests).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.numbers)

    def number(self, index: int) -> int:
        return self.numbers[index]

    def starts(self, frames: int) -> range:
        return range(max(FRAMES - frames, 0) + 1)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        number, count = self.numbers[index], min(frames, FRAMES - start)
        # First, so that a download without masks fails before any video is decoded.
        labels = (
            true_ids(part_of(self._root, "proposal", number), start, count, self._size) if "labels" in wanted else None
        )
        if number in self._cached:
            clip = cached_clip(self._cached[number], start, count)
        else:
            file = part_of(self._root, "video", number)
            some = [
                squeezed(x.pixels[None] / 255, self._size, self._size, False)
                for x in islice(iter_frames(file), start, start + count)
            ]
            _expect_whole(file, len(some), count)
            clip = Clip(torch.cat(some), torch.ones(count, dtype=torch.bool))
        return clip._replace(labels=labels).padded(frames)

    def _cache(self, video: Path, cache: Path) -> Path | None:
        try:
            file = cached_frames(video, self._size, cache, antialias=False)
            _expect_whole(video, len(np.load(file, mmap_mode="r")), FRAMES)
        except ValueError as error:
            report_skipped(error)
            return None
        return file


def _digest(video: Path) -> str:
    try:
        return content_digest([video])[:16]
    except OSError:  # such as a broken link, which is reported when it is decoded
        return ""


def _expect_whole(video: Path, found: int, expected: int) -> None:
    if found < expected:
        raise ValueError(f"{video}: has fewer than {FRAMES} frames")
