"""From what a user names as data to a data set."""

import os
from pathlib import Path

from statm_models.data.annotated.clips import AnnotatedClips
from statm_models.data.annotated.splits import annotated_split, split_named, split_readers
from statm_models.data.clevrer import SPLITS, Clevrer, files_in, is_clevrer
from statm_models.data.clip import ResizeMode, Videos
from statm_models.data.find_videos import expect_videos
from statm_models.data.movi import MOVi, find_shards
from statm_models.data.own_videos import OwnVideos
from statm_models.data.scenes import Shapes
from statm_models.data.user_dataset import DatasetVideos, UserDataset
from statm_models.util.files import existing

SHAPES = "builtin:shapes"
COLLISIONS = "builtin:collisions"
# Stored slots are of one length, and annotated videos are cut to this one, which is MOVi's.
CLIP_FRAMES = 24
Data = str | os.PathLike[str]


def kind_of(data: Data | UserDataset) -> str:
    """One of "shapes", "movi", "clevrer", "annotated", "own" for a user's videos, or "dataset" for a Dataset."""
    if isinstance(data, UserDataset):
        return "dataset"
    if data == SHAPES:
        return "shapes"
    if find_shards(root := existing(data)):
        return "movi"
    if root.is_dir() and is_clevrer(root):
        return "clevrer"
    if split_readers(root):
        return "annotated"
    expect_videos(root)
    return "own"


def splits_of(data: Data) -> list[str]:
    """The names of the splits to look for in `data`."""
    if (kind := kind_of(data)) == "movi":
        return sorted({match["split"] for match in find_shards(Path(data)).values()})
    if kind == "annotated":
        readers = split_readers(Path(data))
        return [split for split in ("train", "validation") if split_named(readers, split)] or list(readers)
    if kind != "clevrer":
        return list(SPLITS)
    present = {number for part, number in files_in(Path(data)) if part == "video"}
    return [split for split, numbers in SPLITS.items() if present.intersection(numbers)] or ["train"]


def data_set(data: Data, split: str, size: int, cache: Path | None = None, clip_frames: int = CLIP_FRAMES) -> Videos:
    """One split of MOVi, CLEVRER, the built-in shapes or an annotated data set.

    Args:
        size: the side at which shapes are drawn and videos are decoded. MOVi comes as it is stored.
        cache: a folder for decoded frames. With None, each read decodes its video.
        clip_frames: the length of the clips that an annotated data set's videos are cut into.
    """
    if (kind := kind_of(data)) == "own":
        raise ValueError(
            f"{data}: holds no MOVi shards, is not CLEVRER, and has no folders JPEGImages and Annotations nor "
            "YouTube-VIS's JSON, so it has no splits and no true masks"
        )
    if kind == "annotated":
        return AnnotatedClips(annotated_split(data, split), split, size, clip_frames, cache, padded=False)
    if kind == "clevrer":
        return Clevrer(Path(data), split, size, cache)
    return Shapes(split, size) if kind == "shapes" else MOVi(Path(data), split)


def training_videos(
    data: Data | UserDataset,
    size: int,
    frames: int,
    cache: Path,
    *,
    resumes_v0_1: bool = False,
    mode: ResizeMode = "bilinear",
) -> Videos:
    """The split `train`, or a user's videos.

    Args:
        resumes_v0_1: list a user's videos as version 0.1 did, to resume its runs.
        mode: how real videos are squeezed to `size`.
    """
    if isinstance(data, UserDataset):
        return DatasetVideos(data)
    kind = kind_of(data)
    if kind == "own" or (kind == "annotated" and resumes_v0_1):  # 0.1 took a data set for a folder of videos
        return OwnVideos(Path(data), size, frames, cache, resumes_v0_1, mode)
    if kind == "annotated":
        return AnnotatedClips(annotated_split(data, "train"), "train", size, frames, cache, padded=True, mode=mode)
    return data_set(data, "train", size, cache)
