"""Telling apart the objects of one group, by where the memory expects each of them.

This runs on the CPU, as it is a little branching work on a few hundred patches.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import RingMemory, slot_attention
from statm_models.families.discovery.blobs import Blob, find_blobs
from statm_models.families.discovery.recall import remember

_HALF_LIFE = 4.0
# The memory's weight for a frame in which an object touched another, or was hidden. Seen alone, it has 1.
_TOUCHING_WEIGHT = 0.02
_HIDDEN_WEIGHT = 1e-4

# The cost of giving a blob to a slot is their distance, in sums of their radii, plus these differences.
_MAX_DISTANCE = 3.0
_AREA_WEIGHT = 0.5
_APPEARANCE_WEIGHT = 3.0
# The cost for a slot that has had no object yet.
_NEW_OBJECT_COST = 3.0
# A slot joins another's blob if that is larger than expected by this share of the slot's own area.
_MIN_VISIBLE_SHARE = 0.3
_APPEARANCE_TEMPERATURE = 0.1


class Track(NamedTuple):
    """What is known of each slot's object. Lengths are in patches, and pairs are a row and a column."""

    position: Tensor  # [N, 2], in the last frame
    velocity: Tensor  # [N, 2], per frame
    variance: Tensor  # [N, 2]
    area: Tensor  # [N]; 0 until the slot has had an object
    appearance: Tensor  # [N, C]
    memory: RingMemory

    @classmethod
    def empty(cls, slots: int, dim: int, capacity: int) -> "Track":
        """The state before the first frame."""
        return cls(
            position=torch.zeros(slots, 2),
            velocity=torch.zeros(slots, 2),
            variance=torch.ones(slots, 2),
            area=torch.zeros(slots),
            appearance=torch.zeros(slots, dim),
            memory=RingMemory(capacity),
        )

    @property
    def expected(self) -> Tensor:
        """[N, 2], the position in the coming frame."""
        return self.position + self.velocity


def follow(mask: Tensor, features: Tensor, min_area: float, track: Track) -> tuple[Tensor, Track]:
    """Share one frame of a group among its slots.

    Args:
        mask: [rows, columns], the group's share of each patch.
        features: [rows, columns, C].
        min_area: a smaller blob is a fragment, and goes with the nearest object.

    Returns:
        For every patch of the frame the slot of the nearest object, [rows, columns], and the next track.
    """
    blobs = find_blobs(mask, features, min_area) or find_blobs(mask, features, 1)[:1]
    alone: dict[int, Blob] = {}
    touching: dict[int, Blob] = {}
    for blob, slots in _claims(blobs, track):
        if len(slots) == 1:
            alone[slots[0]] = blob
        else:
            touching |= _split(blob, slots, track)
    return _nearest_slot(alone | touching, mask.shape), _updated(track, alone, touching, mask.shape)


def _claims(blobs: list[Blob], track: Track) -> list[tuple[Blob, list[int]]]:
    """Blobs with the slots that are in them. Each slot gets a blob of its own, if there are enough."""
    from scipy import optimize  # here, as importing a family needs only torch

    if not blobs:
        return []
    costs = torch.stack([_costs(blob, track) for blob in blobs])
    # Where blobs outnumber slots, the larger ones go first.
    costs -= torch.tensor([blob.area / blobs[0].area for blob in blobs])[:, None]
    matched, owners = (indices.tolist() for indices in optimize.linear_sum_assignment(costs.numpy()))
    claims = [(blobs[blob], [owner]) for blob, owner in zip(matched, owners, strict=True)]
    for slot, area in enumerate(track.area.tolist()):
        if slot in owners or area == 0:
            continue
        gaps = torch.stack([(blob.places - track.expected[slot]).norm(dim=1).min() for blob, _ in claims])
        blob, slots = claims[int(gaps.argmin())]
        has_room = blob.area >= track.area[slots].sum() + _MIN_VISIBLE_SHARE * area
        if has_room and gaps.min() <= _radius(track.area[slot]):
            slots.append(slot)
    return claims


def _costs(blob: Blob, track: Track) -> Tensor:
    """[N], of giving the blob to each slot."""
    radii = _radius(track.area) + _radius(torch.tensor(blob.area))
    distance = ((track.expected - blob.centre).norm(dim=1) / radii).clamp(max=_MAX_DISTANCE)
    growth = (blob.area / track.area).log().abs()
    unlikeness = 1 - functional.normalize(track.appearance, dim=1) @ blob.appearance
    costs = distance + _AREA_WEIGHT * growth + _APPEARANCE_WEIGHT * unlikeness
    return torch.where(track.area > 0, costs, _NEW_OBJECT_COST)


def _radius(area: Tensor) -> Tensor:
    return (area / torch.pi).sqrt()


def _split(blob: Blob, slots: list[int], track: Track) -> dict[int, Blob]:
    """Slots compete for the patches of a blob, by appearance and by a Gaussian around their expected positions."""
    places = blob.places - blob.centre
    means = track.expected[slots] - blob.centre
    precisions = 1 / track.variance[slots]
    # -(place - mean)² · precision / 2, multiplied out so that it is a dot product.
    keys = [places, places.square(), torch.ones_like(places), blob.features]
    queries = [
        means * precisions,
        -precisions / 2,
        -means.square() * precisions / 2,
        functional.normalize(track.appearance[slots], dim=1) / _APPEARANCE_TEMPERATURE,
    ]
    _, masks = slot_attention(torch.cat(queries, 1)[None], torch.cat(keys, 1)[None], scale=1.0, return_masks=True)
    winners = masks[0].argmax(dim=0)
    shares = {slot: winners == index for index, slot in enumerate(slots)}
    return {slot: Blob(blob.places[won], blob.features[won]) for slot, won in shares.items() if won.any()}


def _nearest_slot(found: dict[int, Blob], grid: torch.Size) -> Tensor:
    from scipy import ndimage

    if not found:
        return torch.zeros(grid, dtype=torch.int64)
    slots = torch.full(grid, -1)
    for slot, blob in found.items():
        slots[blob.places.unbind(1)] = slot
    nearest = ndimage.distance_transform_edt(slots.numpy() < 0, return_distances=False, return_indices=True)
    return slots[torch.from_numpy(nearest).unbind()]


def _updated(track: Track, alone: dict[int, Blob], touching: dict[int, Blob], grid: torch.Size) -> Track:
    """Write what was measured to the memory, and read back what to expect. A hidden object keeps its course."""
    position = track.expected.clamp(torch.zeros(2), torch.tensor(grid) - 1)
    velocity = torch.zeros_like(position)
    variance = track.variance.clone()
    area = track.area.clone()
    appearance = track.appearance.clone()
    weights = torch.full_like(area, _HIDDEN_WEIGHT)
    for slot, blob in touching.items():
        # Part of the object may be covered, which shifts its centre and spoils its shape.
        position[slot] = (position[slot] + blob.centre) / 2
        velocity[slot] = position[slot] - track.position[slot]
        weights[slot] = _TOUCHING_WEIGHT
    for slot, blob in alone.items():
        position[slot] = blob.centre
        variance[slot] = blob.variance
        area[slot] = blob.area
        appearance[slot] = blob.appearance
        # An object that turns up far from where it was expected has not moved there in one frame.
        surprise = (blob.centre - track.expected[slot]).norm()
        if track.area[slot] > 0 and surprise <= _MAX_DISTANCE * _radius(area[slot]):
            velocity[slot] = blob.centre - track.position[slot]
        weights[slot] = 1
    measured = [velocity, variance, area[:, None], appearance]
    recalled, memory = remember(track.memory, torch.cat(measured, dim=1), weights, _HALF_LIFE)
    velocity, variance, area, appearance = recalled.split([part.shape[1] for part in measured], dim=1)
    return Track(position, velocity, variance, area[:, 0], appearance, memory)
