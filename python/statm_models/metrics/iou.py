"""Scores from the intersection over union of a video's objects. The background is not one of them."""

import math

import numpy as np
import torch
from torch import Tensor

from statm_kernels.toolkit import expect_mask
from statm_models.metrics.overlaps import Array, as_tensor, overlaps


def miou(true: Array, predicted: Array, counted: Array | None = None, *, hinted: Array | None = None) -> Tensor:
    """One float64 score per video, [B]: the mean over its visible objects, each with its frames pooled.

    Args:
        true, predicted, counted: as for `ari`.
        hinted: bool [B, K], the objects that condition the model. Only they are scored, object k against slot k.
            Without it, objects are matched to slots for the largest total.

    The score is NaN for a video with no object to score.
    """
    tables = overlaps(true, predicted, counted)
    if hinted is None:
        scores = [mean_iou(table, None) for table in tables]
    else:
        conditioned = as_tensor("hinted", hinted).cpu()
        expect_mask("hinted", conditioned, "BK", conditioned.new_empty(len(tables), conditioned.shape[-1]))
        scores = [mean_iou(table, row.numpy()) for table, row in zip(tables, conditioned, strict=True)]
    return torch.tensor(scores, dtype=torch.float64)


def mbo(true: Array, predicted: Array, counted: Array | None = None) -> Tensor:
    """The mean best overlap: one float64 score per video, [B], with the arguments of `ari`.

    Each object takes its best IoU with any slot over the whole video, and several may take the same slot.
    The score is NaN for a video with no object.
    """
    scores = [mean_best_overlap(table) for table in overlaps(true, predicted, counted)]
    return torch.tensor(scores, dtype=torch.float64)


def mean_best_overlap(table: np.ndarray) -> float:
    """`mbo` of one video, from its table of `overlaps`."""
    objects = 1 + np.flatnonzero(table[1:].sum(axis=1))
    return float(_ious(table)[objects].max(axis=1).mean()) if len(objects) else math.nan


def mean_iou(table: np.ndarray, hinted: np.ndarray | None) -> float:
    """`miou` of one video, from its table of `overlaps` and its row of `hinted`."""
    visible = 1 + np.flatnonzero(table[1:].sum(axis=1))
    objects = visible if hinted is None else np.intersect1d(visible, 1 + np.flatnonzero(hinted))
    if not len(objects):
        return math.nan
    if hinted is None:
        return matched_iou(table) / len(objects)
    predicted = objects[objects < table.shape[1]]
    return float(_ious(table)[predicted, predicted].sum()) / len(objects)


def matched_iou(table: np.ndarray) -> float:
    """The largest total that a one-to-one matching of objects to slots reaches."""
    from scipy.optimize import linear_sum_assignment

    ious = _ious(table)[1:]
    return float(ious[linear_sum_assignment(ious, maximize=True)].sum())


def _ious(table: np.ndarray) -> np.ndarray:
    unions = table.sum(axis=1, keepdims=True) + table.sum(axis=0) - table
    return table / np.maximum(unions, 1)
