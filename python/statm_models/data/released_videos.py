"""How version 0.1 listed a folder's videos. Its runs store a fingerprint of that list, and resume on it."""

import hashlib
import re
from pathlib import Path

from statm_models.data.find_videos import Video, walk

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_VIDEO_SUFFIXES = {".3gp", ".avi", ".flv", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv"}
_VIDEO_SUFFIXES |= {".ts", ".webm", ".wmv"}


def released_videos(root: Path) -> list[Video]:
    """Video files by their suffix, and folders that hold images and no video."""
    found = [Video(root)] if root.is_file() else []
    for folder, _, names in walk(root):
        files = [folder / name for name in names if not name.startswith(".")]
        videos = [Video(file) for file in files if file.suffix.lower() in _VIDEO_SUFFIXES]
        images = sorted((file for file in files if file.suffix.lower() in _IMAGE_SUFFIXES), key=_numeric_order)
        found += videos or ([Video(folder, images)] if images else [])
    return found


def stored_bytes(video: Path) -> int:
    """A video's size, as a run's fingerprint counts it."""
    return sum(part.stat().st_size for part in _parts(video))


def released_cache_file(video: Path, size: int, cache: Path) -> Path:
    """Where version 0.1 cached that video: the frames that the run began on, which a damaged one no longer gives."""
    stamps = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in _parts(video)]
    cache_version = 1
    antialiased = True
    key = ascii((cache_version, size, antialiased, stamps))
    return cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"


def _parts(video: Path) -> list[Path]:
    if not video.is_dir():
        return [video]
    return sorted(file for file in video.iterdir() if file.suffix.lower() in _IMAGE_SUFFIXES)


def _numeric_order(file: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", file.stem.lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
