"""Agglomerative clustering of a video's parts into groups, such as "sky" or "person"."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Two groups' affinity is the cosine of their centres, plus the cosine across their seam, plus this if both are clear of
# the frame's border, as a rider and a horse are.
_INTERIOR_BONUS = 0.2
# Groups that hardly touch are taken to have this many pairs of neighbours more, with this cosine.
_SEAM_PRIOR_PAIRS = 10
_SEAM_PRIOR_COSINE = 0.4
# Groups with a higher cosine are one thing, and merge even if that leaves a slot unused.
_SAME_THING_COSINE = 0.8
# A group is specks, as a ViT's outlier tokens are, if its patches have fewer of their four neighbours in it.
_MIN_NEIGHBOURS = 1.0
# Specks merge first, but only among so few groups, or as many as there are slots. Among more, they may be a rim.
_FEW_GROUPS = 7


class Level(NamedTuple):
    """One step of the merging."""

    members: Tensor  # [groups, parts], 0 or 1
    smaller: int  # the smaller of the two groups that merge next
    is_unfinished: bool  # whether those two are one thing, or one of them is specks


class _Statistics(NamedTuple):
    """Sums over the sampled frames."""

    frames: int
    area: Tensor  # [parts]
    border: Tensor  # [parts], the sides of patches that lie on the frame's border
    pairs: Tensor  # [parts, parts], the neighbouring patches
    pair_cosines: Tensor  # [parts, parts]


def merge_levels(centres: Tensor, labels: Tensor, features: Tensor, slots: int) -> Iterator[Level]:
    """Each step from a group for each part that won a patch down to one group. Groups are sorted from the largest.

    Args:
        centres: [parts, C].
        labels: [T, rows, columns], each patch's part.
        features: [T, rows, columns, C].
    """
    statistics = _statistics(labels, features, len(centres))
    members = torch.eye(len(centres))[statistics.area > 0]
    while len(members) > 1:
        members = members[(members @ statistics.area).argsort(descending=True, stable=True)]
        means = functional.normalize(members * statistics.area, p=1, dim=1) @ centres
        cosines = means @ means.T
        affinity = (cosines + _layout_affinity(members, statistics)).fill_diagonal_(-torch.inf)
        neighbours = (members @ statistics.pairs @ members.T).diag() / (members @ statistics.area)
        is_specks = neighbours < _MIN_NEIGHBOURS
        specks_first = len(members) <= max(slots, _FEW_GROUPS) and bool(is_specks.any())
        if specks_first:
            affinity[~is_specks] = -torch.inf
        larger, smaller = sorted(divmod(int(affinity.argmax()), len(members)))
        yield Level(members, smaller, specks_first or bool(cosines[larger, smaller] > _SAME_THING_COSINE))
        others = [group for group in range(len(members)) if group not in (larger, smaller)]
        members = torch.cat([members[others], (members[larger] + members[smaller])[None]])
    yield Level(members, smaller=0, is_unfinished=False)


def _statistics(labels: Tensor, features: Tensor, parts: int) -> _Statistics:
    pairs = torch.zeros(parts * parts)
    pair_cosines = torch.zeros(parts * parts)
    border = torch.zeros(parts)
    for axis in (1, 2):
        lines = labels.movedim(axis, 0)
        line_features = features.movedim(axis, 0)
        pair = (lines[:-1] * parts + lines[1:]).flatten()
        cosines = torch.linalg.vecdot(line_features[:-1], line_features[1:]).flatten()
        pairs += pair.bincount(minlength=len(pairs))
        pair_cosines += pair.bincount(cosines, minlength=len(pairs))
        border += lines[[0, -1]].flatten().bincount(minlength=parts)
    pairs = pairs.view(parts, parts)
    pair_cosines = pair_cosines.view(parts, parts)
    area = labels.flatten().bincount(minlength=parts).float()
    return _Statistics(len(labels), area, border, pairs + pairs.T, pair_cosines + pair_cosines.T)


def _layout_affinity(members: Tensor, statistics: _Statistics) -> Tensor:
    """[groups, groups]: how much their places in the frames speak for merging each two."""
    pairs = members @ statistics.pairs @ members.T
    pair_cosines = members @ statistics.pair_cosines @ members.T
    seam = (pair_cosines + _SEAM_PRIOR_PAIRS * _SEAM_PRIOR_COSINE) / (pairs + _SEAM_PRIOR_PAIRS)
    # A group is not interior at all once it has as much border as a square of its area has side.
    side = (members @ statistics.area / statistics.frames).sqrt()
    interior = (1 - members @ statistics.border / statistics.frames / side).clamp(min=0)
    return seam + _INTERIOR_BONUS * interior.outer(interior)
