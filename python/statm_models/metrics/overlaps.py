"""The table of pixel counts that every score of a segmentation comes from."""

import numpy as np
import torch
from torch import Tensor

_DENSE_LABELS = 256


def overlaps(true: Tensor, predicted: Tensor, counted: Tensor | None = None) -> list[np.ndarray]:
    """For each video, the pixels with true label i and predicted label j, with all frames pooled.

    Args:
        true, predicted: integer labels [B, ...]. Labels outside 0 to 255 are renumbered, 0 staying first.
        counted: bool, of the same shape; False leaves a pixel out.
    """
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
        kept = ... if counted is None else counted[video].bool()
        (rows, height), (columns, width) = _numbered(true[video][kept]), _numbered(predicted[video][kept])
        cells = torch.bincount(columns.add(rows, alpha=width), minlength=height * width)
        tables.append(cells.view(height, width).cpu().numpy())
    return tables


def _numbered(labels: Tensor) -> tuple[Tensor, int]:
    labels = labels.flatten()
    low, high = map(int, labels.aminmax()) if len(labels) else (0, 0)
    if low >= 0 and high < _DENSE_LABELS:
        return labels.int(), high + 1
    names, numbers = labels.unique(return_inverse=True)
    return (numbers + 1) * (labels != 0), len(names) + 1
