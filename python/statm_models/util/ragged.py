"""Index arithmetic for groups of unequal sizes that are packed into one NumPy array, without loops."""

import numpy as np


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Where each group starts, and where the last ends: [2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def concatenated_ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each `range(start, end)`, one after another: for each entry, the number of its range and its value."""
    sizes = ends - starts
    owners = np.arange(len(starts)).repeat(sizes)
    place_in_range = np.arange(len(owners)) - offsets_of(sizes)[owners]
    return owners, starts[owners] + place_in_range


def matches(keys: np.ndarray, sorted_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with keys[i] == sorted_keys[j], as an array of i and one of j."""
    return concatenated_ranges(sorted_keys.searchsorted(keys), sorted_keys.searchsorted(keys, "right"))


def argmax_by_group(groups: np.ndarray, scores: np.ndarray, last_on_ties: bool = False) -> np.ndarray:
    """For each distinct value of `groups`, in rising order, the index of its entry with the highest score."""
    indices = np.arange(len(groups))
    tie_breaker = -indices if last_on_ties else indices
    order = np.lexsort((tie_breaker, -scores, groups))
    _, group_starts = np.unique(groups[order], return_index=True)
    return order[group_starts]
