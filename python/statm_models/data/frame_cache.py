"""Videos decoded once for training, into memory-mapped 8-bit frames of the model's size."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from statm_models.data.clip import Clip
from statm_models.data.video import IMAGE_SUFFIXES, iter_frames, squeezed
from statm_models.files import GrowingArray, atomic
from statm_models.progress import tracked

_VERSION = 1


def parts_of(video: Path) -> list[Path]:
    return (
        sorted(file for file in video.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES) if video.is_dir() else [video]
    )


def cached_frames(video: Path, size: int, cache: Path, antialias: bool) -> Path:
    stamps = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in parts_of(video)]
    file = cache / f"{hashlib.sha256(ascii((_VERSION, size, antialias, stamps)).encode()).hexdigest()[:32]}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_suffix(".lock")):  # ranks share the cache
            if not file.exists():
                with atomic(file) as partial, partial.open("wb") as opened:
                    array = GrowingArray(opened)
                    for frame in iter_frames(video):
                        array.extend(squeezed(frame.pixels[None], size, size, antialias).numpy())
    return file


def cached_clip(file: Path, start: int, frames: int) -> Clip:
    pixels = torch.tensor(np.load(file, mmap_mode="r")[start : start + frames])
    return Clip(pixels / 255, torch.ones(len(pixels), dtype=torch.bool)).padded(frames)


def each_in_threads(work: Callable, videos: Sequence) -> list[Any]:
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        return list(tracked(pool.map(work, videos), "Decoding videos", len(videos)))
    finally:
        pool.shutdown(cancel_futures=True)
