"""Which rows attend to which. It follows from frames, classes, scores and boxes, and is worked out on the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.rows import Rows
from statm_models.util.boxes import box_iou
from statm_models.util.ragged import argmax_by_group, concatenated_ranges, matches, offsets_of


class Groups(NamedTuple):
    """Sets of rows that attend to one another. A row may be in several; its copy in each is a token."""

    offsets: Tensor  # [groups + 1], where each group's tokens start
    # The rest are None where each row is one token.
    members: Tensor | None = None  # [tokens], each token's row
    positions: Tensor | None = None  # [tokens], into the stack's position embedding
    wanted: Tensor | None = None  # [rows], the token that gives each row's output
    wanted_offsets: Tensor | None = None  # [groups + 1], where each group starts in `wanted`


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for it."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=True)


def frames(rows: Rows, device: torch.device) -> Groups:
    """SKEL's groups: the rows of each frame."""
    _, sizes = np.unique(rows.time, return_counts=True)
    return Groups(on_device(offsets_of(sizes), device))


def windows(rows: Rows, device: torch.device) -> tuple[Groups, Tensor]:
    """TKEL's groups: each frame with the one before it. Frames 0 and 1 share a window.

    It also returns which tokens carry temporal knowledge, bool [tokens].
    """
    start_of_row = rows.time - (rows.frame > 0)
    start_times, window_of_row, wanted_counts = np.unique(start_of_row, return_inverse=True, return_counts=True)
    first_row = rows.time.searchsorted(start_times)
    end_row = rows.time.searchsorted(start_times + 2)
    window_of_token, members = concatenated_ranges(first_row, end_row)
    offsets = offsets_of(end_row - first_row)
    positions = rows.time[members] - start_times[window_of_token]
    wanted = np.arange(len(rows.time)) + (offsets[:-1] - first_row)[window_of_row]
    groups = Groups(
        offsets=on_device(offsets, device),
        members=on_device(members, device),
        positions=on_device(positions, device),
        wanted=on_device(wanted, device),
        wanted_offsets=on_device(offsets_of(wanted_counts), device),
    )
    in_earlier_frame = (positions == 0) & (rows.frame[members] > 0)
    return groups, on_device(in_earlier_frame, device)


def neighbours(rows: Rows, config: STKETConfig, direction: int = -1) -> np.ndarray:
    """The same object's row one frame before, or else two; -1 if there is none. A direction of 1 looks ahead."""
    neighbour = np.full(len(rows.time), -1)
    object_boxes = rows.boxes[:, 1]
    for gap in (2, 1):  # the nearer frame comes last, and overwrites
        row, other = matches(rows.time + direction * gap, rows.time)
        linked = rows.label[row] == rows.label[other]
        if config.matching == "iou":
            scores = box_iou(object_boxes[row], object_boxes[other])
            linked &= scores >= config.match_iou
        else:
            scores = rows.score[other]
        best = argmax_by_group(row[linked], scores[linked], last_on_ties=True)
        neighbour[row[linked][best]] = other[linked][best]
    return neighbour


def chains(rows: Rows, previous: np.ndarray, config: STKETConfig, device: torch.device) -> Groups:
    """STA's groups, one for each row: the same object's occurrences, oldest first. `previous` is from `neighbours`."""
    window = config.window
    table = _follow_links(previous, window)[:, ::-1]  # each row's past, and last the row itself
    positions = (table >= 0).cumsum(axis=1) - 1
    if config.sta_span == "frames":  # the earliest window that holds the row; only the first one reaches past it
        future = _follow_links(neighbours(rows, config, direction=1), window)[:, 1:]
        table = np.concatenate([table, future], axis=1)
        window_start = (rows.frame - window + 1).clip(min=0)
        positions = rows.frame[table] - window_start[:, None]
    inside = (table >= 0) & (positions >= 0) & (positions < window)
    offsets = offsets_of(inside.sum(axis=1))
    earlier_tokens = inside[:, : window - 1].sum(axis=1)
    return Groups(
        offsets=on_device(offsets, device),
        members=on_device(table[inside], device),
        positions=on_device(positions[inside], device),
        wanted=on_device(offsets[:-1] + earlier_tokens, device),
        wanted_offsets=on_device(np.arange(len(previous) + 1), device),
    )


def _follow_links(links: np.ndarray, length: int) -> np.ndarray:
    """[rows, length]: each row, then where its links lead, and -1 past their end."""
    steps = [np.arange(len(links))]
    for _ in range(length - 1):
        steps.append(np.where(steps[-1] < 0, -1, links[steps[-1]]))
    return np.stack(steps, axis=1)
