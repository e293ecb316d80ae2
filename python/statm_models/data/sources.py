"""From what a user names as data to a data set."""

import os
from pathlib import Path

from statm_models.data.clip import Videos
from statm_models.data.movi import MOVi, find_shards
from statm_models.data.scenes import Shapes

SHAPES = "builtin:shapes"
Data = str | os.PathLike[str]


def existing(data: Data) -> Path:
    if not Path(data).exists():
        raise FileNotFoundError(f"{data}: no such file or folder")
    return Path(data)


def is_annotated(data: Data) -> bool:
    return data == SHAPES or bool(find_shards(existing(data)))


def annotated_videos(data: Data, split: str, size: int) -> Videos:
    """MOVi or the built-in scenes, which are drawn at `size`."""
    if not is_annotated(data):
        raise ValueError(f"{data}: holds no MOVi shards; scores need true masks, as MOVi and {SHAPES} have")
    return Shapes(split, size) if data == SHAPES else MOVi(Path(data), split)
