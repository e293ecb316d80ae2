"""Built-in colliding discs, as ready-made slots: each is (x, y, radius), so velocities have to come from the past."""

from typing import NamedTuple

import torch
from torch import Tensor

DISCS, SLOT_DIM = 4, 3
_SUBSTEPS = 4


class Collisions(NamedTuple):
    slots: Tensor  # [clips, frames, DISCS, SLOT_DIM]
    hit: Tensor  # bool [clips, frames, DISCS]: whether a disc collided since the frame before


def colliding_discs(clips: int, frames: int, seed: int) -> Collisions:
    """Discs head for the middle from all sides, and collide elastically with masses by area. There are no walls."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(clips, *shape, generator=generator)

    radii, bearings = uniform(0.3, 0.45, DISCS), (torch.arange(DISCS) + uniform(-0.25, 0.25, DISCS) + uniform(0, 4, 1))
    speeds, aims = uniform(0.12, 0.2, DISCS), uniform(-0.25, 0.25, DISCS)
    bearings = bearings.gather(1, uniform(0, 1, DISCS).argsort(dim=1)) * (2 * torch.pi / DISCS)
    places = torch.view_as_real(torch.polar(0.5 + speeds * uniform(6, 11, DISCS), bearings))
    velocities = torch.view_as_real(torch.polar(speeds, bearings + torch.pi + aims))
    reach, shares = radii[:, None] + radii[:, :, None], 2 / (1 + (radii[:, :, None] / radii[:, None]) ** 2)
    slots, hits, hit = [], [], torch.zeros(clips, DISCS, dtype=torch.bool)
    for step in range(frames * _SUBSTEPS):
        if step % _SUBSTEPS == 0:
            slots.append(torch.cat([places, radii[..., None]], dim=2))
            hits.append(hit)
            hit = torch.zeros_like(hit)
        apart = places[:, :, None] - places[:, None]
        squares, closing = (
            apart.square().sum(dim=3),
            ((velocities[:, :, None] - velocities[:, None]) * apart).sum(dim=3),
        )
        meets = (squares < reach**2) & (closing < 0)
        velocities = velocities - (torch.where(meets, shares * closing / squares, 0)[..., None] * apart).sum(dim=2)
        places, hit = places + velocities / _SUBSTEPS, hit | meets.any(dim=2)
    return Collisions(torch.stack(slots, dim=1), torch.stack(hits, dim=1))
