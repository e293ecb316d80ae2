"""Finding the checkpoint that a folder stands for."""

import re
from collections.abc import Iterable
from pathlib import Path

from statm_models.util.files import existing

# The finished model in a run's folder, and the extractor in a folder of slots.
RESULT_NAME = "model.safetensors"
_NUMBERED_CHECKPOINTS = ("checkpoint-*.safetensors", "ckpt-*.flax", "checkpoints-0/ckpt-*.flax")


def checkpoint_in(path: Path) -> Path:
    """`path` itself if it is a file. For a folder, its finished model or else its newest checkpoint."""
    if not existing(path).is_dir():
        return path
    if (path / RESULT_NAME).exists():
        return path / RESULT_NAME
    for pattern in _NUMBERED_CHECKPOINTS:
        if files := by_number(path.glob(pattern)):
            return files[-1]
    raise FileNotFoundError(f"{path}: the folder holds no checkpoint")


def by_number(files: Iterable[Path]) -> list[Path]:
    """The files whose names end in a number, such as `ckpt-21`, in rising order of it."""
    numbered = [(int(match[1]), file) for file in files if (match := re.fullmatch(r"\w+?[-_](\d+)", file.stem))]
    return [file for _, file in sorted(numbered)]
