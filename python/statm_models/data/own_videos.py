"""A user's videos and folders of frames as a training set."""

import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from statm_models.data.augmentation import random_augmentation
from statm_models.data.clip import Clip, ResizeMode, Videos, window_starts
from statm_models.data.find_videos import Found, Video, find_videos
from statm_models.data.frame_cache import cached_clip, cached_frames, digest_in_name, each_in_threads, video_digest
from statm_models.data.released_videos import released_cache_file, released_videos, stored_bytes
from statm_models.util.progress import log


class _Cached(NamedTuple):
    video: Path
    file: Path
    digest: str


class OwnVideos(Videos):
    """An item is a window. Windows cover every frame, so a video's last one may overlap the one before.

    Videos that cannot be read are named together, and left out.

    Args:
        root: a video, or a folder that holds videos and folders of frames at any depth.
        size: the side of the square that frames are squeezed to.
        frames: the length of a window.
        cache: the folder for the squeezed frames.
        resumes_v0_1: list the videos as version 0.1 did, to resume one of its runs.
        mode: how frames are squeezed.
    """

    provides = frozenset()

    def __init__(
        self, root: Path, size: int, frames: int, cache: Path, resumes_v0_1: bool = False, mode: ResizeMode = "bilinear"
    ) -> None:
        def decode(video: Video) -> _Cached | str:
            try:
                if resumes_v0_1 and (file := released_cache_file(video.path, size, cache)).exists():
                    return _Cached(video.path, file, video_digest(video.path, video.frames))
                file = cached_frames(video.path, size, cache, antialias=True, images=video.frames, mode=mode)
            except ValueError as error:
                return str(error)
            return _Cached(video.path, file, digest_in_name(file))

        found = Found(released_videos(root), unreadable=[], notices=[]) if resumes_v0_1 else find_videos(root)
        for notice in found.notices:
            log.warning(notice)
        results = each_in_threads(decode, found.videos)
        videos = [result for result in results if isinstance(result, _Cached)]
        faults = found.unreadable + [result for result in results if isinstance(result, str)]
        if not videos:
            raise ValueError("; ".join(faults) or f"{root}: holds no videos or folders of frames to train on")
        if faults:
            log.warning(f"left out {len(faults):,} of {len(faults) + len(videos):,} videos: {'; '.join(faults)}")

        self.frames = frames
        self._size = size
        self._files = [video.file for video in videos]
        self._lengths = [len(np.load(file, mmap_mode="r")) for file in self._files]
        windows = []  # each one's video and first frame
        for number, length in enumerate(self._lengths):
            windows += [(number, start) for start in window_starts(length, frames)]
        self._windows = np.array(windows)
        self.description = f"{len(videos):,} videos, {sum(self._lengths):,} frames"
        self.fingerprint = repr([(os.path.relpath(each.video, root), stored_bytes(each.video)) for each in videos])
        self.content = hashlib.sha256("".join(video.digest for video in videos).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._windows)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        video, first = self._windows[index]
        return cached_clip(self._files[video], first + start, frames)

    def read_augmented(self, index: int, frames: int, wanted: Collection[str], rng: np.random.Generator) -> Clip:
        video, _ = self._windows[index]
        change = random_augmentation(self._lengths[video], self._size, frames, rng)
        return change.applied(cached_clip(self._files[video], change.start, frames, change.stride))
