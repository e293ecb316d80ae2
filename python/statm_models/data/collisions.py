"""Built-in colliding discs, as ready-made slots: each is (x, y, radius), so velocities have to come from the past."""

from typing import NamedTuple

import torch
from torch import Tensor

DISCS = 4
SLOT_DIM = 3
_SUBSTEPS = 4


class Collisions(NamedTuple):
    """Clips of discs, and when each collided."""

    slots: Tensor  # [clips, frames, DISCS, SLOT_DIM]
    hit: Tensor  # bool [clips, frames, DISCS]: whether a disc collided since the frame before


def colliding_discs(clips: int, frames: int, seed: int) -> Collisions:
    """Discs head for the middle from all sides, and collide elastically with masses by area. There are no walls."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(clips, *shape, generator=generator)

    radii = uniform(0.3, 0.45, DISCS)
    sectors = torch.arange(DISCS) + uniform(-0.25, 0.25, DISCS) + uniform(0, 4, 1)
    speeds = uniform(0.12, 0.2, DISCS)
    aims = uniform(-0.25, 0.25, DISCS)
    shuffle = uniform(0, 1, DISCS).argsort(dim=1)
    bearings = sectors.gather(1, shuffle) * (2 * torch.pi / DISCS)
    distances = 0.5 + speeds * uniform(6, 11, DISCS)
    positions = torch.view_as_real(torch.polar(distances, bearings))
    velocities = torch.view_as_real(torch.polar(speeds, bearings + torch.pi + aims))
    # For each two discs, [clips, DISCS, DISCS].
    touching_distance = radii[:, None] + radii[:, :, None]
    mass_factor = 2 / (1 + (radii[:, :, None] / radii[:, None]) ** 2)

    slots = []
    hits = []
    hit = torch.zeros(clips, DISCS, dtype=torch.bool)
    for step in range(frames * _SUBSTEPS):
        if step % _SUBSTEPS == 0:
            slots.append(torch.cat([positions, radii[..., None]], dim=2))
            hits.append(hit)
            hit = torch.zeros_like(hit)
        apart = positions[:, :, None] - positions[:, None]
        squared_distance = apart.square().sum(dim=3)
        separating = ((velocities[:, :, None] - velocities[:, None]) * apart).sum(dim=3)
        collides = (squared_distance < touching_distance**2) & (separating < 0)
        impulses = torch.where(collides, mass_factor * separating / squared_distance, 0)
        velocities = velocities - (impulses[..., None] * apart).sum(dim=2)
        positions = positions + velocities / _SUBSTEPS
        hit = hit | collides.any(dim=2)
    return Collisions(torch.stack(slots, dim=1), torch.stack(hits, dim=1))
