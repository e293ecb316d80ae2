"""From masks on the grid of patches to labels that follow the frame's edges."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

# Masks are diffused on a finer grid, with this many cells to a patch's side.
_CELLS_PER_PATCH = 4
_DIFFUSION_STEPS = 14
# A cell has eight neighbours at each of these distances.
_REACHES = (1, 3, 8)
# The distance between two colours in [0, 1] over which a neighbour's weight falls by e.
_COLOUR_SCALE = 0.03
_PIXELS_PER_CHUNK = 1 << 18


def labels_along_edges(masks: Tensor, pixels: Tensor) -> Tensor:
    """Each pixel's slot, uint8 [height, width].

    Args:
        masks: [N, rows, columns], each slot's share of each patch.
        pixels: the frame, uint8 [3, height, width], on the CPU.
    """
    cells = [_CELLS_PER_PATCH * side for side in masks.shape[1:]]
    colours = functional.interpolate(pixels[None], cells, mode="bilinear", antialias=True)[0].to(masks.device) / 255
    masks = functional.interpolate(masks[None], cells, mode="bilinear")[0]
    return _enlarge(_diffuse(masks, colours), colours, pixels.to(masks.device))


def _diffuse(masks: Tensor, colours: Tensor) -> Tensor:
    """Each cell repeatedly takes the mean of its neighbours of like colour, so masks even out up to an edge."""
    distances = torch.stack([(other - colours).square().sum(dim=0).sqrt() for other in _neighbours(colours)])
    weights = (-distances / _COLOUR_SCALE).softmax(dim=0)
    for _ in range(_DIFFUSION_STEPS):
        neighbours = _neighbours(masks)
        masks = torch.zeros_like(masks)
        for neighbour, weight in zip(neighbours, weights, strict=True):
            masks.addcmul_(neighbour, weight)
    return masks


def _neighbours(image: Tensor) -> list[Tensor]:
    """Shifted views of [channels, rows, columns], one for each neighbour."""
    margin = max(_REACHES)
    padded = functional.pad(image, [margin] * 4, mode="replicate")
    _, rows, columns = image.shape
    shifts = [shift for reach in _REACHES for shift in product((-reach, 0, reach), repeat=2) if any(shift)]
    return [padded.narrow(1, margin + down, rows).narrow(2, margin + right, columns) for down, right in shifts]


def _enlarge(masks: Tensor, colours: Tensor, pixels: Tensor) -> Tensor:
    """Joint bilateral upsampling. Only pixels near a change of label need it; the rest take their cell's label."""
    size = pixels.shape[1:]
    coarse = masks.max(dim=0).indices[None, None].float()
    is_mixed = functional.max_pool2d(coarse, 3, 1, 1) != -functional.max_pool2d(-coarse, 3, 1, 1)
    labels = functional.interpolate(coarse.byte(), size, mode="nearest-exact")[0, 0]
    near_edge = functional.interpolate(is_mixed.byte(), size, mode="nearest-exact")[0, 0]
    for places in near_edge.nonzero().split(_PIXELS_PER_CHUNK):
        labels[places.unbind(1)] = _vote(masks, colours, pixels, places)
    return labels


def _vote(masks: Tensor, colours: Tensor, pixels: Tensor, places: Tensor) -> Tensor:
    """The slots of the pixels at `places` [n, 2]. The nine cells around each vote, by nearness in place and colour."""
    _, rows, columns = masks.shape
    _, height, width = pixels.shape
    y, x = places.unbind(1)
    steps = torch.arange(-1, 2, device=places.device)[:, None]
    cell_y = (y + 0.5) * (rows / height)
    cell_x = (x + 0.5) * (columns / width)
    near_rows = (cell_y.long() + steps).clamp(0, rows - 1)[:, None]
    near_columns = (cell_x.long() + steps).clamp(0, columns - 1)[None]
    cells = (near_rows * columns + near_columns).flatten(0, 1)  # [9, n]
    apart = ((near_rows + 0.5 - cell_y).square() + (near_columns + 0.5 - cell_x).square()).flatten(0, 1)
    unlike = sum((plane.take(cells) - own / 255).square() for plane, own in zip(colours, pixels[:, y, x], strict=True))
    weights = (-apart - unlike**0.5 / _COLOUR_SCALE).softmax(dim=0)
    by_cell = masks.flatten(1).T.contiguous()
    votes = functional.embedding_bag(cells.T, by_cell, per_sample_weights=weights.T, mode="sum")
    return votes.argmax(dim=1).byte()
