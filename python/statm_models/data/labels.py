"""A frame's true labels, uint8 [height, width]: 0 is the background, k object k and 255 void."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.metrics.overlaps import VOID as VOID

# Values up to this are object numbers, however few of them are used. Sparse ones above it are grey levels.
MAX_SPARSE_NUMBER = 32


def fitted(labels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The labels at the frames' size. They must have the frames' proportions, give or take the rounding of a side."""
    rows, columns = labels.shape
    if (rows, columns) == (height, width):
        return labels
    rounding = 1 / min(rows, columns, height, width)
    if abs(rows * width / (columns * height) - 1) > max(rounding, 0.01):
        raise ValueError(f"is {columns}x{rows}, but the video's frames are {width}x{height}, in other proportions")
    return np.array(Image.fromarray(labels).resize((width, height), Image.Resampling.NEAREST))


def are_dense(numbers: Collection[int]) -> bool:
    """Whether these count objects, with a few gaps at most."""
    return max(numbers, default=0) <= max(MAX_SPARSE_NUMBER, 2 * len(numbers))


def objects_in(labels: Tensor) -> list[int]:
    """The numbers of the objects that show, in rising order."""
    return [number for number in labels.flatten().bincount().nonzero()[:, 0].tolist() if 0 < number < VOID]


def boxes_of(labels: Tensor, objects: Sequence[int]) -> Tensor:
    """[objects, 4]: (top, left, bottom, right) in [0, 1], around whole pixels; zeros for one that does not show."""
    height, width = labels.shape
    boxes = np.zeros((len(objects), 4), np.float32)
    for box, number in zip(boxes, objects, strict=True):
        mask = labels.numpy() == number
        rows = np.flatnonzero(mask.any(axis=1))
        columns = np.flatnonzero(mask.any(axis=0))
        if len(rows):
            box[:] = rows[0] / height, columns[0] / width, (rows[-1] + 1) / height, (columns[-1] + 1) / width
    return torch.from_numpy(boxes)
