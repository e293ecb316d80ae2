"""From what a user names as data to a data set."""

import os
from pathlib import Path

from statm_models.data.clevrer import SPLITS, Clevrer, files_in, is_clevrer
from statm_models.data.clip import Videos
from statm_models.data.find_videos import expect_videos
from statm_models.data.movi import MOVi, find_shards
from statm_models.data.own_videos import OwnVideos
from statm_models.data.scenes import Shapes
from statm_models.util.files import existing

SHAPES = "builtin:shapes"
COLLISIONS = "builtin:collisions"
Data = str | os.PathLike[str]


def kind_of(data: Data) -> str:
    """One of "shapes", "movi" and "clevrer", or "own" for a user's videos. Anything else is refused."""
    if data == SHAPES:
        return "shapes"
    if find_shards(root := existing(data)):
        return "movi"
    if root.is_dir() and is_clevrer(root):
        return "clevrer"
    expect_videos(root)
    return "own"


def splits_of(data: Data) -> list[str]:
    """The names of the splits to look for in `data`."""
    if (kind := kind_of(data)) == "movi":
        return sorted({match["split"] for match in find_shards(Path(data)).values()})
    if kind != "clevrer":
        return list(SPLITS)
    present = {number for part, number in files_in(Path(data)) if part == "video"}
    return [split for split, numbers in SPLITS.items() if present.intersection(numbers)] or ["train"]


def data_set(data: Data, split: str, size: int, cache: Path | None = None) -> Videos:
    """One split of MOVi, CLEVRER or the built-in shapes.

    Args:
        size: the side at which shapes are drawn and CLEVRER is decoded. MOVi comes as it is stored.
        cache: a folder for CLEVRER's decoded frames. With None, each read decodes its video.
    """
    if (kind := kind_of(data)) == "own":
        raise ValueError(f"{data}: holds no MOVi shards and is not CLEVRER, so it has no splits and no true masks")
    if kind == "clevrer":
        return Clevrer(Path(data), split, size, cache)
    return Shapes(split, size) if kind == "shapes" else MOVi(Path(data), split)


def training_videos(data: Data, size: int, frames: int, cache: Path, *, resumes_v0_1: bool = False) -> Videos:
    """The split `train`, or a user's videos. `resumes_v0_1` lists those as version 0.1 did, to resume its runs."""
    if kind_of(data) == "own":
        return OwnVideos(Path(data), size, frames, cache, resumes_v0_1)
    return data_set(data, "train", size, cache)
