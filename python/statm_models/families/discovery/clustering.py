"""Spherical k-means, as slot attention with no weights."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import slot_attention

_ITERATIONS = 12
# So sharp a softmax gives nearly every point to one centre.
_SCALE = 200.0
_SEEDING_POINTS = 3000


def kmeans(points: Tensor, count: int) -> Tensor:
    """`count` unit centres [count, C] for the unit vectors `points` [P, C]. The same points give the same centres."""
    centres = _spread_centres(points, count)
    for _ in range(_ITERATIONS):
        means = slot_attention(centres[None], points[None], scale=_SCALE)[0]
        # A centre that won nothing has a mean of zero, and stays where it is.
        centres = functional.normalize(means + 1e-4 * centres, dim=1)
    return centres


def _spread_centres(points: Tensor, count: int) -> Tensor:
    """k-means++. It draws on the CPU, so that every device starts alike."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randperm(len(points), generator=generator)[:_SEEDING_POINTS]
    candidates = points[drawn.to(points.device)].cpu()
    distances = torch.full((len(candidates),), 2.0)
    centres = []
    for _ in range(count):
        index = torch.multinomial(distances.clamp(min=1e-9), 1, generator=generator)[0]
        centres.append(candidates[index])
        distances = torch.minimum(distances, 1 - candidates @ candidates[index])
    return torch.stack(centres).to(points.device)
