"""Merging a video's parts into groups, such as "sky" or "person", and sharing the slots among those."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_models.families.discovery.blobs import Blob, find_blobs

# What counts for a merge, beside the cosine of the parts' centres: a smooth seam, and that both lie inside the frame.
_SEAM_WEIGHT = 1.0
_INTERIOR_WEIGHT = 0.2
# Groups that hardly touch are taken to have this many pairs of neighbours more, with this cosine.
_SEAM_PRIOR_PAIRS = 10
_SEAM_PRIOR_COSINE = 0.4
# Groups with a higher cosine are one thing, and merge even if that leaves a slot unused.
_SAME_THING_COSINE = 0.8
# A group is specks, as a ViT's outlier tokens are, if its patches have fewer of their four neighbours in it.
_MIN_NEIGHBOURS = 1.0
# Specks merge first, but only among so few groups, or as many as there are slots. Among more, they may be a rim.
_FEW_GROUPS = 7

# A blob is a look-alike of its group's largest if it has this many patches, share of that one's area, and cosine.
_MIN_AREA = 4
_MIN_AREA_RATIO = 0.15
_MIN_COSINE = 0.65
# A blob is scenery if it lies along the frame's border for more than this many sides of a square of its area.
_MAX_BORDER = 1.25
# Look-alikes get slots if they are seen apart in this share of the frames.
_MIN_FRAME_SHARE = 0.25
# In tracking, a blob is a fragment below this share of the usual area of its group's smallest object.
_FRAGMENT_RATIO = 0.3


class Grouping(NamedTuple):
    """Which parts make up each group, and which slots track it. Groups are numbered from the largest."""

    group_of_part: Tensor  # int64 [parts]; -1 for a part that won no patch
    group_of_slot: Tensor  # int64 [slots]; -1 for an unused slot
    min_area: Tensor  # [slots], in patches and by group: a smaller blob is a fragment, and no look-alike


class _Level(NamedTuple):
    """One step of the merging."""

    members: Tensor  # [groups, parts], 0 or 1
    smaller: int  # the smaller of the two groups that merge next
    is_unfinished: bool  # whether those two are one thing, or one of them is specks


class _Object(NamedTuple):
    area: float
    group: int


class _Statistics(NamedTuple):
    """Sums over the sampled frames."""

    frames: int
    area: Tensor  # [parts]
    border: Tensor  # [parts], the sides of patches that lie on the frame's border
    pairs: Tensor  # [parts, parts], the neighbouring patches
    pair_cosines: Tensor  # [parts, parts]


def group_parts(centres: Tensor, masks: Tensor, features: Tensor, slots: int) -> Grouping:
    """Merge parts until there is a slot for each group and for each of its look-alike objects. All on the CPU.

    Args:
        centres: [parts, C].
        masks: [T, rows, columns, parts], each part's share of each patch.
        features: [T, rows, columns, C].
    """
    statistics = _statistics(masks.argmax(dim=3), features, len(centres))
    candidates = []
    for members, smaller, is_unfinished in _levels(centres, statistics, max(slots, _FEW_GROUPS)):
        if len(members) > slots or is_unfinished:
            continue
        objects = [_object_areas(masks @ parts, features) for parts in members]
        group_of_part = torch.where(members.any(dim=0), members.argmax(dim=0), -1)
        candidates.append(Grouping(group_of_part, *_share_slots(objects, slots)))
        left_out = _further_objects(objects)[slots - len(members) :]
        # Scenery gives up its slot for a look-alike, and an object only for a larger one.
        if not left_out or left_out[0].area < sum(objects[smaller]) or len(members) <= 2:
            break
    # Of equals `max` takes the first, so groups are merged further only if that gives more look-alikes a slot.
    return max(candidates, key=_further_slots)


def _further_slots(grouping: Grouping) -> int:
    """How many slots share a group with an earlier one."""
    groups = [group for group in grouping.group_of_slot.tolist() if group >= 0]
    return len(groups) - len(set(groups))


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


def _levels(centres: Tensor, statistics: _Statistics, few: int) -> Iterator[_Level]:
    """Agglomerative clustering, from a group for each part that won a patch down to one group."""
    members = torch.eye(len(centres))[statistics.area > 0]
    while len(members) > 1:
        members = members[(members @ statistics.area).argsort(descending=True, stable=True)]
        means = functional.normalize(members * statistics.area, p=1, dim=1) @ centres
        cosines = means @ means.T
        affinity = (cosines + _layout_affinity(members, statistics)).fill_diagonal_(-torch.inf)
        neighbours = (members @ statistics.pairs @ members.T).diag() / (members @ statistics.area)
        is_specks = neighbours < _MIN_NEIGHBOURS
        specks_first = len(members) <= few and bool(is_specks.any())
        if specks_first:
            affinity[~is_specks] = -torch.inf
        larger, smaller = sorted(divmod(int(affinity.argmax()), len(members)))
        yield _Level(members, smaller, specks_first or bool(cosines[larger, smaller] > _SAME_THING_COSINE))
        others = [group for group in range(len(members)) if group not in (larger, smaller)]
        members = torch.cat([members[others], (members[larger] + members[smaller])[None]])
    yield _Level(members, smaller=0, is_unfinished=False)


def _layout_affinity(members: Tensor, statistics: _Statistics) -> Tensor:
    """[groups, groups]: how much their places in the frames speak for merging each two."""
    pairs = members @ statistics.pairs @ members.T
    pair_cosines = members @ statistics.pair_cosines @ members.T
    seam = (pair_cosines + _SEAM_PRIOR_PAIRS * _SEAM_PRIOR_COSINE) / (pairs + _SEAM_PRIOR_PAIRS)
    # A group is not interior at all once it has as much border as a square of its area has side.
    side = (members @ statistics.area / statistics.frames).sqrt()
    interior = (1 - members @ statistics.border / statistics.frames / side).clamp(min=0)
    return _SEAM_WEIGHT * seam + _INTERIOR_WEIGHT * interior.outer(interior)


def _object_areas(masks: Tensor, features: Tensor) -> list[float]:
    """The usual area of each object in a group's `masks` [T, rows, columns], largest first. Scenery has none."""
    by_frame = [_look_alikes(*frame) for frame in zip(masks, features, strict=True)]
    areas = []
    for rank in range(max(map(len, by_frame))):
        seen = [blobs[rank].area for blobs in by_frame if len(blobs) > rank]
        if len(seen) >= _MIN_FRAME_SHARE * len(masks):
            areas.append(sum(seen) / len(seen))
    return areas


def _look_alikes(mask: Tensor, features: Tensor) -> list[Blob]:
    """The largest blob and those like it. The head and the legs of a half-hidden person are not alike."""
    blobs = find_blobs(mask, features, _MIN_AREA)
    if not blobs or _is_scenery(blobs[0], mask.shape):
        return []
    return [
        blob
        for blob in blobs
        if blob.area >= _MIN_AREA_RATIO * blobs[0].area and blob.appearance @ blobs[0].appearance >= _MIN_COSINE
    ]


def _is_scenery(blob: Blob, grid: torch.Size) -> bool:
    border = (blob.places == 0).sum() + (blob.places == torch.tensor(grid) - 1).sum()
    return bool(border > _MAX_BORDER * blob.area**0.5)


def _further_objects(objects: list[list[float]]) -> list[_Object]:
    """All but the first of each group's objects, largest first."""
    return sorted((_Object(area, group) for group, areas in enumerate(objects) for area in areas[1:]), reverse=True)


def _share_slots(objects: list[list[float]], slots: int) -> tuple[Tensor, Tensor]:
    """`group_of_slot` and `min_area`. Each group gets a slot, and the largest look-alikes get the rest."""
    further = _further_objects(objects)[: slots - len(objects)]
    smallest = {group: area for area, group in further}
    groups = sorted([*range(len(objects)), *(group for _, group in further)])
    groups += [-1] * (slots - len(groups))
    min_areas = [_FRAGMENT_RATIO * smallest.get(group, 0.0) for group in range(slots)]
    return torch.tensor(groups), torch.tensor(min_areas)
