"""The adjusted Rand index of video segmentations."""

import numpy as np
import torch
from torch import Tensor

from statm_models.metrics.overlaps import Array, overlaps


def ari(true: Array, predicted: Array, counted: Array | None = None) -> Tensor:
    """One float64 score per video, [B], with all its frames pooled, so a swap of identities costs.

    Args:
        true, predicted: integer labels [B, ...], as tensors or NumPy arrays. Their numbering does not matter.
        counted: bool, of the same shape; False leaves a pixel out.

    The score is 1 where the index is undefined, as for no pixels or for a single cluster on both sides.
    """
    return torch.tensor([rand_index(table) for table in overlaps(true, predicted, counted)], dtype=torch.float64)


def fg_ari(true: Array, predicted: Array, counted: Array | None = None) -> Tensor:
    """`ari` over the pixels whose true label is not 0, the background."""
    return torch.tensor([rand_index(table[1:]) for table in overlaps(true, predicted, counted)], dtype=torch.float64)


def rand_index(table: np.ndarray) -> float:
    # Python's integers are exact, where the product of two pair counts overflows int64.
    cells, rows, columns, pairs = (
        sum(n * (n - 1) for n in sizes[sizes > 1].tolist())
        for sizes in (table, table.sum(axis=1), table.sum(axis=0), table.sum(keepdims=True))
    )
    spread = (rows + columns) * pairs - 2 * rows * columns
    return 2 * (cells * pairs - rows * columns) / spread if spread else 1.0
