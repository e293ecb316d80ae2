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

import numpy as np
import torch

from statm_models.data.clip import Clip, Videos
from statm_models.data.frame_cache import cached_clip, cached_frames, each_in_threads
from statm_models.data.video import iter_frames, resize_frames
from statm_models.util.files import content_digest, json_of

SPLITS = {"train": range(10_000), "validation": range(10_000, 15_000), "test": range(15_000, 20_000)}
FRAMES = 128
_VIDEO_NAME = re.compile(r"(?P<kind>video)_(?P<number>\d{5})\.mp4")
_JSON_NAME = re.compile(r"(?P<kind>annotation|proposal)_(?P<number>\d{5})\.json")
_SPLIT_OF_QUESTIONS = {
    "train.json": "train",
    "val.json": "validation",
    "validation.json": "validation",
    "test.json": "test",
}
_MAX_DEPTH = 5

# A file's kind, and its video's number or its split.
FileKey = tuple[str, int | str]


class SkippedVideoWarning(UserWarning):
    """A video or its annotation cannot be read, and is left out."""


@lru_cache(4)
def _index(root: Path, modified: int) -> dict[FileKey, Path]:
    files: dict[FileKey, Path] = {}
    for folder, folders, names in os.walk(root, followlinks=True):
        too_deep = len(Path(folder).relative_to(root).parts) > _MAX_DEPTH
        folders[:] = [] if too_deep else sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if match := _VIDEO_NAME.fullmatch(name) or _JSON_NAME.fullmatch(name):
                files.setdefault((match["kind"], int(match["number"])), Path(folder, name))
            elif name in _SPLIT_OF_QUESTIONS:
                files.setdefault(("questions", _SPLIT_OF_QUESTIONS[name]), Path(folder, name))
    return files


def files_in(root: Path) -> dict[FileKey, Path]:
    """The files under `root`, by ("video", "annotation" or "proposal", number) and by ("questions", split)."""
    return _index(root.resolve(), root.stat().st_mtime_ns)


def is_clevrer(root: Path) -> bool:
    """Whether `root` holds CLEVRER. Others name their files video_00001.mp4 too, but not in folders of a thousand."""
    files = files_in(root)
    in_thousands = any(re.fullmatch(r"video_\d{5}-\d{5}", file.parent.name) for file in files.values())
    return in_thousands or any(kind in ("annotation", "proposal") for kind, _ in files)


def report_skipped(error: Exception) -> None:
    """Warn that the video which `error` names is left out."""
    warnings.warn(f"{error}; that video is left out", SkippedVideoWarning, stacklevel=2)


def part_of(root: Path, kind: str, number: int) -> Path:
    """The "video", "annotation" or "proposal" file of that video, or a ValueError that names it."""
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
    """A proposal file's masks for `frames` frames from `start`, as ids: uint8 [frames, size, size].

    An id is 1 + the place in its frame's list of the first mask over that pixel. It is no identity across frames.
    """
    ids = np.zeros((frames, size, size), np.uint8)
    with json_of(path) as proposal:
        for plane, frame in zip(ids, proposal["frames"][start : start + frames], strict=True):
            for place, each in reversed(list(enumerate(frame["objects"][:255], 1))):
                height, width = each["mask"]["size"]
                ends = np.cumsum(_runs(each["mask"]["counts"]))
                rows = np.arange(size) * height // size
                columns = np.arange(size) * width // size
                if ends[-1] != height * width:
                    raise ValueError("a mask's runs do not add up to its size")
                # Runs go down the columns, and every second one is inside the mask.
                run_of_pixel = ends.searchsorted(rows[:, None] + height * columns, "right")
                plane[run_of_pixel % 2 == 1] = place
    return torch.from_numpy(ids)


def _runs(counts: str) -> list[int]:
    """Decode COCO's compressed run lengths. A character holds five bits, and a sixth says that more follow."""
    runs: list[int] = []
    value = shift = 0
    for digit in (ord(character) - 48 for character in counts):
        value |= (digit & 31) << shift
        shift += 5
        if shift > 35:
            raise ValueError("a mask has a run of impossible length")
        if not digit & 32:
            if digit & 16:  # the sign bit
                value -= 1 << shift
            if len(runs) > 2:  # later runs are stored as differences
                value += runs[-2]
            runs.append(value)
            value = shift = 0
    return runs


class Clevrer(Videos):
    """One split of CLEVRER.

    Args:
        size: frames are squeezed to this side, with no antialiasing.
        cache: a folder for the decoded frames. With one, unreadable videos are found at the start.
    """

    provides = frozenset({"labels"})
    frames = FRAMES
    skips_unreadable = True

    def __init__(self, root: Path, split: str, size: int, cache: Path | None = None) -> None:
        _index.cache_clear()  # the root's time does not show what changed deeper down
        files = files_in(root)
        self.numbers = [number for number in SPLITS.get(split, ()) if ("video", number) in files]
        self._root = root
        self._size = size
        self._cached: dict[int, Path] = {}
        if cache is not None and self.numbers:
            found = each_in_threads(lambda number: self._cache(files["video", number], cache), self.numbers)
            self._cached = {number: file for number, file in zip(self.numbers, found, strict=True) if file}
            self.numbers = list(self._cached)
        if not self.numbers:
            raise ValueError(
                f"{root}: has no readable CLEVRER video of the split {split!r}; splits are {', '.join(SPLITS)}"
            )
        self.description = f"CLEVRER {split}, {len(self):,} videos"
        self.fingerprint = repr(self.numbers)

    @cached_property
    def digests(self) -> list[str]:
        """A digest of each video's file."""
        files = [part_of(self._root, "video", number) for number in self.numbers]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(_digest, files))

    @cached_property
    def content(self) -> str:  # type: ignore[override]
        """A digest of all the videos' bytes."""
        return hashlib.sha256("".join(self.digests).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self.numbers)

    def number(self, index: int) -> int:
        return self.numbers[index]

    def starts(self, frames: int) -> range:
        return range(max(FRAMES - frames, 0) + 1)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        number = self.numbers[index]
        count = min(frames, FRAMES - start)
        labels = None
        if "labels" in wanted:  # first, so that a download without masks fails before any video is decoded
            labels = true_ids(part_of(self._root, "proposal", number), start, count, self._size)
        if number in self._cached:
            clip = cached_clip(self._cached[number], start, count)
        else:
            file = part_of(self._root, "video", number)
            window = islice(iter_frames(file), start, start + count)
            resized = [
                resize_frames(frame.pixels[None] / 255, self._size, self._size, antialias=False) for frame in window
            ]
            _expect_whole(file, len(resized), count)
            clip = Clip(torch.cat(resized), torch.ones(count, dtype=torch.bool))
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
