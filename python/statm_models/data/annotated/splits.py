"""Finding an annotated data set's layout, and a split by its name."""

import os
from pathlib import Path

from statm_models.data.annotated.davis import davis_splits
from statm_models.data.annotated.video import WHOLE, Split, SplitReaders
from statm_models.data.annotated.ytvis import ytvis_splits
from statm_models.data.frame_folders import visible_files, visible_folders
from statm_models.util.files import existing

_SYNONYMS = (("validation", "val", "valid"), ("train", "training"), ("test", "test-dev"))
_DOWNLOAD_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".md", ".txt"}


def split_readers(root: Path) -> SplitReaders:
    """Empty unless `root` is an annotated data set, or the folder that one was unpacked in."""
    if root.is_file():
        return ytvis_splits(root)
    if readers := ytvis_splits(root) or davis_splits(root):
        return readers
    folders = visible_folders(root)
    if len(folders) == 1 and all(file.suffix.lower() in _DOWNLOAD_SUFFIXES for file in visible_files(root)):
        return ytvis_splits(folders[0]) or davis_splits(folders[0])
    return {}


def split_named(readers: SplitReaders, split: str) -> str | None:
    """The data set's own name for `split`, or None. One with no splits is all for training."""
    synonyms = next((group for group in _SYNONYMS if split.lower() in group), ())
    candidates = [split.lower(), *synonyms, *([WHOLE] if "train" in synonyms else [])]
    by_lower_case = {name.lower(): name for name in readers}
    return next((by_lower_case[name] for name in candidates if name in by_lower_case), None)


def annotated_split(root: str | os.PathLike[str], split: str | None = None) -> Split:
    """One split of a data set in the layout of DAVIS, YouTube-VOS or YouTube-VIS.

    Args:
        split: such as "train" or "val". None is the validation split, or every video of a data set with no splits.
    """
    readers = split_readers(existing(root))
    if not readers:
        raise ValueError(f"{root}: has neither the folders JPEGImages and Annotations, nor YouTube-VIS's JSON files")
    if split is None:
        split = WHOLE if list(readers) == [WHOLE] else "validation"
    name = split_named(readers, split)
    if name is None:
        raise ValueError(f"{root}: has no split {split!r}, only {', '.join(sorted(readers))}")
    return readers[name]()
