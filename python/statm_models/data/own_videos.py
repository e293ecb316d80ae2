"""A user's videos and folders of frames as a training set. Each is decoded once, into a cache at the model's size."""

import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from statm_models.data.clip import Clip, Videos
from statm_models.data.video import IMAGE_SUFFIXES, iter_frames, squeezed
from statm_models.files import GrowingArray, atomic
from statm_models.progress import tracked

_VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv"}
_VIDEO_SUFFIXES |= {".ts", ".webm", ".wmv"}
_CACHE_VERSION = 1


def find_videos(root: Path) -> list[Path]:
    """Video files, and folders that hold images and no video."""
    if root.is_file():
        return [root]
    found, seen = [], set()
    for folder, folders, names in os.walk(root, followlinks=True):
        repeated = os.path.realpath(folder) in seen
        seen.add(os.path.realpath(folder))
        folders[:] = [] if repeated else sorted(name for name in folders if not name.startswith("."))
        files = [] if repeated else [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        videos = [file for file in files if file.suffix.lower() in _VIDEO_SUFFIXES]
        found += videos or [Path(folder)] * any(file.suffix.lower() in IMAGE_SUFFIXES for file in files)
    if not found:
        raise ValueError(f"{root}: holds no MOVi shards, videos or folders of frames")
    return found


class OwnVideos(Videos):
    """An item is a window. Windows cover every frame, so a video's last one may overlap the one before."""

    provides = frozenset()

    def __init__(self, root: Path, size: int, frames: int, cache: Path) -> None:
        videos, self.frames = find_videos(root), frames
        cache.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            cached = pool.map(lambda video: _cached(video, size, cache), videos)
            self._files = list(tracked(cached, "Decoding videos", len(videos)))
        lengths = [len(np.load(file, mmap_mode="r")) for file in self._files]
        self._windows = np.array(
            [(i, max(min(t, length - frames), 0)) for i, length in enumerate(lengths) for t in range(0, length, frames)]
        )
        self.description = f"{len(videos):,} videos, {sum(lengths):,} frames"
        self.fingerprint = repr([(os.path.relpath(video, root), _sizes(video)) for video in videos])

    def __len__(self) -> int:
        return len(self._windows)

    def read(self, index: int, frames: int, wanted: Collection[str], rng: np.random.Generator | None = None) -> Clip:
        video, start = self._windows[index]
        pixels = torch.tensor(np.load(self._files[video], mmap_mode="r")[start : start + frames])
        return Clip(pixels / 255, torch.ones(len(pixels), dtype=torch.bool)).padded(frames)


def _parts(video: Path) -> list[Path]:
    return (
        sorted(file for file in video.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES) if video.is_dir() else [video]
    )


def _sizes(video: Path) -> int:
    return sum(part.stat().st_size for part in _parts(video))


def _cached(video: Path, size: int, cache: Path) -> Path:
    stamps = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in _parts(video)]
    file = cache / f"{hashlib.sha256(ascii((_CACHE_VERSION, size, stamps)).encode()).hexdigest()[:32]}.npy"
    with FileLock(file.with_suffix(".lock")):  # ranks share the cache
        if not file.exists():
            with atomic(file) as partial, partial.open("wb") as opened:
                array = GrowingArray(opened)
                for frame in iter_frames(video):
                    array.extend(squeezed(frame.pixels[None], size, size).numpy())
    return file
