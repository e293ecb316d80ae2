"""Videos decoded once for training, into memory-mapped 8-bit frames of the model's size."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from filelock import FileLock

from statm_models.data.clip import Clip, ResizeMode
from statm_models.data.frame_folders import frame_files
from statm_models.data.video import iter_frames, iter_images, resize_frames
from statm_models.util.files import GrowingArray, atomic, content_digest, errors_named
from statm_models.util.progress import with_progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_VERSION = 2


def cached_frames(
    video: Path,
    size: int,
    cache: Path,
    antialias: bool,
    images: Sequence[Path] | None = None,
    mode: ResizeMode = "bilinear",
) -> Path:
    """The .npy file of a video's frames, uint8 [T, 3, size, size]. Its name starts with a digest of the video's bytes.

    Args:
        video: a file, or a folder of frames. One that cannot be read raises a ValueError.
        images: the folder's frames in order, if they are known.
        mode: "bicubic" is never antialiased.
    """
    if images is None and video.is_dir():
        images = frame_files(video).files
    resizing = "antialiased" if antialias else "plain"
    if mode == "bicubic":
        resizing = mode
    file = cache / f"{video_digest(video, images)}-{size}-{resizing}-v{_VERSION}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # ranks share the cache
            if not file.exists():
                with atomic(file) as partial, partial.open("wb") as opened:
                    array = GrowingArray(opened)
                    for frame in iter_images(images) if images else iter_frames(video):
                        array.extend(resize_frames(frame.pixels[None], size, size, antialias, mode).numpy())
    return file


def video_digest(video: Path, images: Sequence[Path] | None) -> str:
    """A digest of a file's bytes, or of those of a folder's `images`."""
    files = images or [video]
    with errors_named(video, "cannot be read ({})", OSError):
        if irregular := [file for file in files if not file.is_file()]:
            raise ValueError(f"{irregular[0].name} is a broken link, or is not a regular file")
        return content_digest(files)[:32]


def digest_in_name(cached: Path) -> str:
    """The `video_digest` of the video that `cached_frames` made this file from."""
    return cached.name.partition("-")[0]


def cached_clip(file: Path, start: int, frames: int, stride: int = 1) -> Clip:
    """`frames` frames of a file from `cached_frames`, `stride` apart from `start` on, and padded past its end."""
    pixels = torch.tensor(np.load(file, mmap_mode="r")[start : start + frames * stride : stride])
    return Clip(pixels / 255, torch.ones(len(pixels), dtype=torch.bool)).padded(frames)


def each_in_threads(work: Callable[[Item], Result], videos: Sequence[Item]) -> list[Result]:
    """`work(video)` for each video, in order, on torch's number of threads and with a progress bar."""
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(with_progress(pool.map(work, videos), "Decoding videos", len(videos)))
    finally:
        pool.shutdown(cancel_futures=True)
