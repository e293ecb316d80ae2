"""Which rows attend to which. It follows from frames, classes, scores and boxes, and is worked out on the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.rows import Rows
from statm_models.util.indexing import best_in, box_iou, matches, offsets_of, ranges


class Groups(NamedTuple):
    """A token is a copy of a row within a group."""

    offsets: Tensor  # of the tokens
    # None where each row is one token.
    members: Tensor | None = None  # each token's row
    positions: Tensor | None = None
    wanted: Tensor | None = None  # for each row, the token that gives its output
    wanted_offsets: Tensor | None = None


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def frames(rows: Rows, device: torch.device) -> Groups:
    return Groups(on_device(offsets_of(np.unique(rows.time, return_counts=True)[1]), device))


def windows(rows: Rows, device: torch.device) -> tuple[Groups, Tensor]:
    """Each frame with the one before it; and which tokens carry temporal knowledge. Frames 0 and 1 share a window."""
    starts, window_of, counts = np.unique(rows.time - (rows.frame > 0), return_inverse=True, return_counts=True)
    first, end = rows.time.searchsorted(starts), rows.time.searchsorted(starts + 2)
    owners, members = ranges(first, end)
    offsets, positions = offsets_of(end - first), rows.time[members] - starts[owners]
    wanted = np.arange(len(rows.time)) + (offsets[:-1] - first)[window_of]
    arrays = offsets, members, positions, wanted, offsets_of(counts)
    earlier = (positions == 0) & (rows.frame[members] > 0)
    return Groups(*(on_device(array, device) for array in arrays)), on_device(earlier, device)


def neighbours(rows: Rows, config: STKETConfig, direction: int = -1) -> np.ndarray:
    """The same object's row one frame before, or else two; -1 if there is none. A direction of 1 looks ahead."""
    found = np.full(len(rows.time), -1)
    for gap in (2, 1):
        row, other = matches(rows.time + direction * gap, rows.time)
        linked, merit = rows.label[row] == rows.label[other], rows.score[other]
        if config.matching == "iou":
            merit = box_iou(rows.boxes[row, 1], rows.boxes[other, 1])
            linked &= merit >= config.match_iou
        best = best_in(row[linked], merit[linked], last_on_ties=True)
        found[row[linked][best]] = other[linked][best]
    return found


def chains(rows: Rows, previous: np.ndarray, config: STKETConfig, device: torch.device) -> Groups:
    """A group for each row: the same object's occurrences, oldest first."""
    window, each = config.window, np.arange(len(previous))
    table = _followed(previous, window)[:, ::-1]
    positions = (table >= 0).cumsum(axis=1) - 1
    if config.sta_span == "frames":  # the earliest window that holds the row; only the first one reaches past it
        table = np.concatenate([table, _followed(neighbours(rows, config, 1), window)[:, 1:]], axis=1)
        positions = rows.frame[table] - (rows.frame - window + 1).clip(min=0)[:, None]
    inside = (table >= 0) & (positions >= 0) & (positions < window)
    offsets = offsets_of(inside.sum(axis=1))
    wanted = offsets[:-1] + inside[:, : window - 1].sum(axis=1)
    arrays = offsets, table[inside], positions[inside], wanted, np.append(each, len(each))
    return Groups(*(on_device(array, device) for array in arrays))


def _followed(links: np.ndarray, length: int) -> np.ndarray:
    """[rows, length]: each row, then where its links lead, and -1 past their end."""
    steps = [np.arange(len(links))]
    for _ in range(length - 1):
        steps.append(np.where(steps[-1] < 0, -1, links[steps[-1]]))
    return np.stack(steps, axis=1)
