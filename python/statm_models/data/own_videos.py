"""A user's videos and folders of frames as a training set."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from statm_models.data.clip import Clip, Videos
from statm_models.data.frame_cache import cached_clip, cached_frames, each_in_threads, parts_of
from statm_models.data.video import IMAGE_SUFFIXES

_VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv"}
_VIDEO_SUFFIXES |= {".ts", ".webm", ".wmv"}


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
        self._files = each_in_threads(lambda video: cached_frames(video, size, cache, antialias=True), videos)
        lengths = [len(np.load(file, mmap_mode="r")) for file in self._files]
        self._windows = np.array(
            [(i, max(min(t, length - frames), 0)) for i, length in enumerate(lengths) for t in range(0, length, frames)]
        )
        self.description = f"{len(videos):,} videos, {sum(lengths):,} frames"
        self.fingerprint = repr(
            [(os.path.relpath(video, root), sum(part.stat().st_size for part in parts_of(video))) for video in videos]
        )

    def __len__(self) -> int:
        return len(self._windows)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        video, first = self._windows[index]
        return cached_clip(self._files[video], first + start, frames)
