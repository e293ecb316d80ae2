"""All the scores of one video's segmentation, gathered a frame at a time."""

import math
import statistics
from typing import NamedTuple

import numpy as np
import torch

from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import mean_best_overlap, mean_iou
from statm_models.metrics.overlaps import Array, overlaps


class VideoScores(NamedTuple):
    """NaN stands for a score that the video leaves undefined."""

    ari: float
    fg_ari: float
    miou: float
    mbo: float
    frame_fg_ari: float  # the mean over the frames that show an object, each scored alone


class VideoScorer:
    """Keeps only counts of pixels, so a video of any length fits in memory."""

    def __init__(self) -> None:
        self.frames = 0
        self._table = np.zeros((1, 1), np.int64)
        self._frame_fg_aris: list[float] = []

    def add(self, true: Array, predicted: Array, counted: Array | None = None) -> None:
        """Count one frame. Labels are [height, width], from 0 to 255; False in `counted` leaves a pixel out."""
        for labels in (true, predicted):
            # `overlaps` would renumber others, and differently in each frame.
            if labels.dtype != torch.uint8 and (int(labels.min()) < 0 or int(labels.max()) > 255):
                raise ValueError(f"labels must lie from 0 to 255, got {int(labels.min())} to {int(labels.max())}")
        (table,) = overlaps(true[None], predicted[None], None if counted is None else counted[None])
        self.add_table(table)

    def add_table(self, table: np.ndarray) -> None:
        """Count one frame, from its table of `overlaps`."""
        rows, columns = table.shape
        growth = np.maximum(np.subtract(table.shape, self._table.shape), 0)
        self._table = np.pad(self._table, [(0, extra) for extra in growth])
        self._table[:rows, :columns] += table
        if table[1:].any():
            self._frame_fg_aris.append(rand_index(table[1:]))
        self.frames += 1

    def scores(self, hinted: np.ndarray | None = None) -> VideoScores:
        """Over the frames so far. `hinted` is this video's row of the argument of `miou`."""
        return VideoScores(
            ari=rand_index(self._table),
            fg_ari=rand_index(self._table[1:]),
            miou=mean_iou(self._table, hinted),
            mbo=mean_best_overlap(self._table),
            frame_fg_ari=statistics.fmean(self._frame_fg_aris) if self._frame_fg_aris else math.nan,
        )
