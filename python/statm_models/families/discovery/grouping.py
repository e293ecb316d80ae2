"""Choosing how far to merge a video's parts, and sharing the slots among the groups and their objects."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_models.families.discovery.blobs import Blob, find_blobs
from statm_models.families.discovery.merging import merge_levels

# A blob is a look-alike of its group's largest if it has this many patches, share of that one's area, and cosine.
_MIN_AREA = 4
_MIN_AREA_RATIO = 0.15
_MIN_COSINE = 0.65
# A blob is scenery if the length that it shares with the frame's border is over this times the root of its area.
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


class _Object(NamedTuple):
    area: float
    group: int


def group_parts(centres: Tensor, masks: Tensor, features: Tensor, slots: int) -> Grouping:
    """Merge parts until there is a slot for each group and for each of its look-alike objects. All on the CPU.

    Args:
        centres: [parts, C].
        masks: [T, rows, columns, parts], each part's share of each patch.
        features: [T, rows, columns, C].
    """
    candidates = []
    for members, smaller, is_unfinished in merge_levels(centres, masks.argmax(dim=3), features, slots):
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
