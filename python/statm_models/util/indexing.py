"""Boxes and ragged lists in NumPy, without loops."""

import numpy as np


def box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of boxes [..., 4] that broadcast. Both corners are pixels of a box, so a side is x2 - x1 + 1."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1).clip(min=0).prod(axis=-1)
    areas = (a[..., 2:] - a[..., :2] + 1).prod(axis=-1) + (b[..., 2:] - b[..., :2] + 1).prod(axis=-1)
    return shared / np.maximum(areas - shared, 1e-12)


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges one after another: for each entry, the number of its range and its value."""
    owners = np.arange(len(starts)).repeat(ends - starts)
    return owners, np.arange(len(owners)) + (starts - offsets_of(ends - starts)[:-1])[owners]


def matches(keys: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with keys[i] == sorted_keys[j]."""
    return ranges(sorted_keys.searchsorted(keys), sorted_keys.searchsorted(keys, "right"))


def best_in(groups: np.ndarray, merit: np.ndarray, last_on_ties: bool = False) -> np.ndarray:
    """For each distinct value of `groups`, in rising order, the index of its entry with the most merit."""
    order = np.lexsort((np.arange(len(groups)) * (-1 if last_on_ties else 1), -merit, groups))
    return order[np.unique(groups[order], return_index=True)[1]]
