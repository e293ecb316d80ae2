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
    """The adjusted Rand index of one table from `overlaps`."""
    # How many pairs of pixels share a label.
    in_both = _pairs_within(table)
    in_true = _pairs_within(table.sum(axis=1))
    in_predicted = _pairs_within(table.sum(axis=0))
    all_pairs = _pairs_within(table.sum(keepdims=True))
    numerator = 2 * (in_both * all_pairs - in_true * in_predicted)
    denominator = (in_true + in_predicted) * all_pairs - 2 * in_true * in_predicted
    return numerator / denominator if denominator else 1.0


def _pairs_within(sizes: np.ndarray) -> int:
    # Python's integers are exact, where the product of two pair counts overflows int64.
    return sum(n * (n - 1) for n in sizes[sizes > 1].tolist())
