"""Which of a folder's images are its frames, and in what order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pictures that FFmpeg cannot read as they are meant to be seen. They are named, and never taken as frames.
UNREAD_IMAGE_SUFFIXES = frozenset({".cr2", ".dng", ".dpx", ".exr", ".heic", ".heif", ".jxl", ".nef", ".tga"})

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "lost+found"})
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")
_CLOCK = re.compile(r"(?<!\d)\d\d\D\d\d\D\d\d(?!\d)")


class _Number(NamedTuple):
    """A number in a file's name."""

    whole: int
    fraction: Decimal


class FrameFiles(NamedTuple):
    """A folder's frames, and what the user should be told about them."""

    files: list[Path]  # in order
    notices: list[str]  # about images that are left out, and frames that are missing


def visible_files(folder: Path) -> list[Path]:
    """The folder's own files that are not hidden, sorted by name."""
    return sorted(file for file in folder.iterdir() if not file.name.startswith(".") and not file.is_dir())


def visible_folders(folder: Path) -> list[Path]:
    """The folder's own folders, sorted by name, without hidden ones and those that archivers and servers add."""
    children = (child for child in folder.iterdir() if not child.name.startswith("."))
    return sorted(child for child in children if child.name not in _SYSTEM_FOLDERS and child.is_dir())


def frame_files(folder: Path, files: Sequence[Path] | None = None) -> FrameFiles:
    """The one sequence of images among `files`, which are all the folder's by default. Several are refused."""
    files = visible_files(folder) if files is None else files
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    strays = [file for file in files if file.suffix.lower() in UNREAD_IMAGE_SUFFIXES]
    if not images:
        unread = f"; convert {listed(strays)} to one of these" if strays else ""
        raise ValueError(f"{folder}: the folder has no images ({', '.join(sorted(IMAGE_SUFFIXES))}){unread}")

    by_pattern = defaultdict(list)
    for image in images:
        by_pattern[_NUMBER.sub("#", image.stem.lower())].append(image)
    sequences = [group for group in by_pattern.values() if len(group) > 1]
    singles = [group[0] for group in by_pattern.values() if len(group) == 1]
    if len(singles) > len(images) - len(singles):  # the names follow no pattern, so none is out of place
        return FrameFiles(list(_numbered(images)), _left_out(folder, strays))
    if len(sequences) > 1:
        raise _several_sequences(folder, [group[0] for group in sequences])

    numbers = _numbered(sequences[0])
    _expect_one_sequence(folder, numbers)
    return FrameFiles(list(numbers), _left_out(folder, singles + strays) + _gaps(folder, numbers))


def listed(files: Sequence[Path], most: int = 5) -> str:
    """The files' names, for a message."""
    more = f" and {len(files) - most:,} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + more


def _numbered(images: Sequence[Path]) -> dict[Path, list[_Number]]:
    """The numbers in each image's name. The images are in their order."""
    parts = {image: _NUMBER.split(image.stem.lower()) for image in images}  # every second part is a number
    # 0.2 follows 0.12 as a time. But times are not written as 1.9 and 1.10, so those count frames.
    counts = any(re.search(r"\.\d+0$", text) for split in parts.values() for text in split[1::2])

    def number(text: str) -> _Number:
        whole, _, fraction = text.partition(".")
        return _Number(int(whole), Decimal(f"0{fraction}" if counts else f"0.{fraction}"))

    def order(image: Path) -> tuple[list[_Number | str], str]:
        return [number(part) if index % 2 else part for index, part in enumerate(parts[image])], image.name

    return {image: [number(text) for text in parts[image][1::2]] for image in sorted(images, key=order)}


def _expect_one_sequence(folder: Path, numbers: dict[Path, list[_Number]]) -> None:
    """Refuse 1.jpg beside 1.png, and a count that starts again, as from cam1_0.png to cam2_0.png."""
    for before, after in pairwise(numbers):
        if numbers[before] == numbers[after]:
            raise _several_sequences(folder, [before, after])
    varying = [index for index, values in enumerate(zip(*numbers.values(), strict=True)) if len(set(values)) > 1]
    counter = varying[-1]
    starts: dict[tuple[_Number, ...], Path] = {}
    for image, values in numbers.items():
        starts.setdefault(tuple(values[:counter]), image)
    firsts = list(starts.values())
    starts_again = len(firsts) > 1 and len({numbers[image][counter] for image in firsts}) == 1
    if starts_again and not _CLOCK.search(firsts[0].stem):
        raise _several_sequences(folder, firsts)


def _several_sequences(folder: Path, examples: Sequence[Path]) -> ValueError:
    return ValueError(f"{folder}: holds several sequences of images ({listed(examples)}); give each its own folder")


def _left_out(folder: Path, strays: Sequence[Path]) -> list[str]:
    return [f"{folder}: left out {listed(strays)}, whose name or format is not the frames'"] if strays else []


def _gaps(folder: Path, numbers: dict[Path, list[_Number]]) -> list[str]:
    """Where frames that mostly count up by one skip a number."""
    steps = {before: numbers[after][-1].whole - numbers[before][-1].whole for before, after in pairwise(numbers)}
    before_gaps = [image for image, step in steps.items() if step > 1]
    if before_gaps and 2 * list(steps.values()).count(1) > len(steps):
        return [f"{folder}: frames are missing after {listed(before_gaps)}"]
    return []
