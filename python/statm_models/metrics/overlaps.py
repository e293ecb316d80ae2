"""The table of pixel counts that every score of a segmentation comes from."""

import numpy as np
import torch
from torch import Tensor

Array = Tensor | np.ndarray
VOID = 255  # in a data set's labels, the pixels that nobody labelled
_DENSE_LABELS = 256


def as_tensor(name: str, array: Array, device: torch.device | None = None) -> Tensor:
    """A tensor on `device`, for the argument called `name`.

    A NumPy array may be read-only, reversed or of a type such as uint16, so it is copied into one that torch has.
    """
    if isinstance(array, np.ndarray):
        array = torch.from_numpy(np.array(array, np.int64 if array.dtype.kind in "iu" else None, order="C"))
    if not isinstance(array, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(array).__name__}")
    return array.to(device)


def overlaps(true: Array, predicted: Array, counted: Array | None = None) -> list[np.ndarray]:
    """For each video, the pixels with true label i and predicted label j, with all frames pooled.

    Args:
        true, predicted: integer labels [B, ...]. Labels outside 0 to 255 are renumbered, 0 staying first.
        counted: bool, of the same shape; False leaves a pixel out.
    """
    predicted = as_tensor("predicted", predicted)
    true = as_tensor("true", true, predicted.device)
    counted = None if counted is None else as_tensor("counted", counted, predicted.device)
    for name, labels in (("true", true), ("predicted", predicted)):
        if labels.is_floating_point():
            raise TypeError(f"{name} must hold integer labels, got {labels.dtype}; take the argmax of soft masks")
    if true.ndim < 2:
        raise ValueError(f"true must be [B, ...], a row of labels per video, got {list(true.shape)}")
    for name, other in (("predicted", predicted), ("counted", counted)):
        if other is not None and other.shape != true.shape:
            raise ValueError(f"{name} must have the shape of true, {list(true.shape)}, got {list(other.shape)}")
    tables = []
    for video in range(len(true)):
        pixels = ... if counted is None else counted[video].bool()
        rows, height = _numbered(true[video][pixels])
        columns, width = _numbered(predicted[video][pixels])
        cells = torch.bincount(columns.add(rows, alpha=width), minlength=height * width)
        tables.append(cells.view(height, width).cpu().numpy())
    return tables


def frame_overlaps(true: Tensor, predicted: Tensor, counted: Tensor | None = None) -> np.ndarray:
    """A table of `overlaps` for each frame of one video, [T, true labels, predicted labels], all numbered alike.

    The arguments are [T, height, width]. One count serves all frames, as each would cost a GPU several syncs.
    """
    rows, height = _numbered(true)
    columns, width = _numbered(predicted)
    frames = torch.arange(len(true), device=true.device)[:, None]
    cells = columns.add(rows, alpha=width).view(len(true), -1) + frames * (height * width)
    cells = cells.flatten() if counted is None else cells[counted.flatten(1)]
    return torch.bincount(cells, minlength=len(true) * height * width).view(-1, height, width).cpu().numpy()


def _numbered(labels: Tensor) -> tuple[Tensor, int]:
    """The labels as flat indices into a table, and the table's length."""
    labels = labels.flatten()
    low, high = map(int, labels.aminmax()) if len(labels) else (0, 0)
    if low >= 0 and high < _DENSE_LABELS:
        return labels.int(), high + 1
    names, numbers = labels.unique(return_inverse=True)
    return (numbers + 1) * (labels != 0), len(names) + 1
