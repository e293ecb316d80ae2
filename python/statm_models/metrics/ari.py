"""The adjusted Rand index of video segmentations."""

import torch
from torch import Tensor


def ari(true: Tensor, predicted: Tensor, counted: Tensor | None = None) -> Tensor:
    """One float64 score per video, [B], with all its frames pooled, so a swap of identities costs.

    Args:
        true, predicted: integer labels [B, ...]. Their numbering does not matter.
        counted: bool, of the same shape; False leaves a pixel out.

    The score is 1 where the index is undefined, as for no pixels or for a single cluster on both sides.
    """
    counted = _checked(true, predicted, counted)
    scores = torch.empty(len(true), dtype=torch.float64)
    for video, keep in enumerate(counted):
        scores[video] = _score(true[video][keep], predicted[video][keep])
    return scores


def fg_ari(true: Tensor, predicted: Tensor, counted: Tensor | None = None) -> Tensor:
    """`ari` over the pixels whose true label is not 0, the background."""
    return ari(true, predicted, _checked(true, predicted, counted) & (true != 0))


def _checked(true: Tensor, predicted: Tensor, counted: Tensor | None) -> Tensor:
    for name, labels in (("true", true), ("predicted", predicted)):
        if labels.is_floating_point():
            raise TypeError(f"{name} must hold integer labels, got {labels.dtype}; take the argmax of soft masks")
    if true.ndim < 2:
        raise ValueError(f"true must be [B, ...], a row of labels per video, got {list(true.shape)}")
    counted = torch.ones_like(true, dtype=torch.bool) if counted is None else counted.bool()
    for name, other in (("predicted", predicted), ("counted", counted)):
        if other.shape != true.shape:
            raise ValueError(f"{name} must have the shape of true, {list(true.shape)}, got {list(other.shape)}")
    return counted


def _score(true: Tensor, predicted: Tensor) -> float:
    _, row, row_sizes = true.unique(return_inverse=True, return_counts=True)
    _, column, column_sizes = predicted.unique(return_inverse=True, return_counts=True)
    _, cell_sizes = (row * len(column_sizes) + column).unique(return_counts=True)
    # Python's integers are exact, where the product of two pair counts overflows int64.
    cells, rows, columns = (sum(n * (n - 1) for n in sizes.tolist()) for sizes in (cell_sizes, row_sizes, column_sizes))
    pairs = len(true) * (len(true) - 1)
    spread = (rows + columns) * pairs - 2 * rows * columns
    return 2 * (cells * pairs - rows * columns) / spread if spread else 1.0
