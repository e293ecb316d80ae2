"""Built-in scenes: shaded shapes that drift, bounce off the walls and pass in front of each other."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.data.clip import Clip, Videos

MAX_OBJECTS = 5
_MIN_OBJECTS = 3
# Lengths are fractions of the frame's side, and rates are per frame.
_RADII = (0.09, 0.16)
_SPEEDS = (0.02, 0.05)
_SEEDS = {"validation": range(250), "test": range(250, 500), "train": range(500, 100_500)}


@dataclass(frozen=True)
class Scenes:
    """A batch of clips with their ground truth.

    Attributes:
        video: [B, T, 3, size, size] in [0, 1].
        labels: uint8 [B, T, size, size]; 0 is the background and k the object of box k - 1.
        boxes: [B, MAX_OBJECTS, 4], (top, left, bottom, right) in [0, 1] around each object's visible pixels in the
            first frame; zeros for an object that has none.
        motion: [B, T, MAX_OBJECTS, 2], how far each object moved since the frame before, in pixels (down, right).
    """

    video: Tensor
    labels: Tensor
    boxes: Tensor
    motion: Tensor

    @property
    def flow(self) -> Tensor:
        """Backward flow [B, T, 2, size, size]: each pixel's `motion`, which is zero on the background."""
        motion = torch.nn.functional.pad(self.motion, (0, 0, 1, 0)).mT
        index = self.labels.long().flatten(2)[:, :, None].expand(-1, -1, 2, -1)
        return motion.gather(3, index).unflatten(3, self.labels.shape[2:])


def moving_shapes(
    batch: int, frames: int, size: int = 64, *, seed: int = 0, device: torch.device | str = "cpu"
) -> Scenes:
    """Draw clips of three to five discs, squares and diamonds, of any colour, on a dark two-colour gradient."""
    expect_positive(batch=batch, frames=frames, size=size)
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return (low + (high - low) * torch.rand(batch, *shape, generator=generator)).to(device)

    present = torch.arange(MAX_OBJECTS, device=device) < uniform(_MIN_OBJECTS, MAX_OBJECTS + 1, 1).floor()
    radii = uniform(*_RADII, 1, MAX_OBJECTS, 1)
    kinds = uniform(0, 3, MAX_OBJECTS, 1, 1, 1).floor()
    colours = uniform(0.15, 1, MAX_OBJECTS, 1, 3, 1, 1)
    centres = _paths(uniform, radii, torch.arange(-1, frames, device=device))

    axis = (torch.arange(size, device=device) + 0.5) / size
    ramp = torch.lerp(axis, axis[:, None], uniform(0, 1, 1, 1, 1, 1))
    video = torch.lerp(uniform(0, 0.35, 1, 3, 1, 1), uniform(0, 0.35, 1, 3, 1, 1), ramp)
    labels = torch.zeros((), dtype=torch.uint8, device=device)
    offsets = (axis - centres[:, 1:, :, :, None]) / radii[..., None]  # [B, T, objects, 2, size], in radii
    clips = torch.arange(batch, device=device)
    for index in uniform(0, 1, MAX_OBJECTS).argsort(dim=1).T:  # from back to front
        rows = offsets[clips, :, index, 0, :, None]
        columns = offsets[clips, :, index, 1, None, :]
        inside = columns.abs() < _half_width(kinds[clips, index], rows) * present[clips, index, None, None, None]
        lit = colours[clips, index] * (0.88 - 0.1 * rows[:, :, None])
        video = torch.where(inside[:, :, None], lit, video)
        labels = torch.where(inside, (index + 1).to(torch.uint8)[:, None, None, None], labels)
    motion = centres.diff(dim=1) * size * present[:, None, :, None]
    return Scenes(video, labels, _visible_boxes(labels[:, 0]), motion)


class Shapes(Videos):
    """`moving_shapes` as a data set. No scene is in two splits."""

    provides = frozenset({"boxes", "labels", "flow"})
    frames = 24
    most_frames = 1024
    max_objects = MAX_OBJECTS

    def __init__(self, split: str, size: int) -> None:
        expect_choice("split", split, _SEEDS)
        self._seeds = _SEEDS[split]
        self._size = size
        self.description = self.fingerprint = f"built-in shapes {split}, {len(self):,} videos"

    def __len__(self) -> int:
        return len(self._seeds)

    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        scenes = moving_shapes(1, start + frames, self._size, seed=self._seeds[index])
        labels = scenes.labels[0, start:]
        return Clip(
            video=scenes.video[0, start:],
            counted=torch.ones(frames, dtype=torch.bool),
            boxes=_visible_boxes(labels),
            labels=labels,
            flow=scenes.flow[0, start:] if "flow" in wanted else None,
        )

    def starts(self, frames: int) -> range:
        """Objects start apart, so that each gets a box."""
        return range(1)


def _paths(uniform: Callable[..., Tensor], radii: Tensor, times: Tensor) -> Tensor:
    """Centres [B, times, objects, 2]. Objects start in different cells of a 3x3 grid, so that each gets a box."""
    cells = uniform(0, 1, 1, 9).argsort(dim=2)[..., :MAX_OBJECTS]
    start = 0.4 * torch.stack([cells // 3, cells % 3], dim=-1) + uniform(0, 0.2, 1, MAX_OBJECTS, 2)
    heading = uniform(0, 2 * math.pi, 1, MAX_OBJECTS)
    velocity = uniform(*_SPEEDS, 1, MAX_OBJECTS, 1) * torch.stack([heading.sin(), heading.cos()], dim=-1)
    room = 1 - 2 * radii
    unbounced = start * room + times[:, None, None] * velocity
    return radii + room - (unbounced % (2 * room) - room).abs()


def _half_width(kind: Tensor, rows: Tensor) -> Tensor:
    """Of a disc, a square or a diamond, at each row. Both are in radii."""
    disc = (1 - rows**2).clamp(min=0).sqrt()
    square = 0.85 * (rows.abs() < 0.85)
    diamond = 1.2 - rows.abs()
    return torch.where(kind == 0, disc, torch.where(kind == 1, square, diamond))


def _visible_boxes(labels: Tensor) -> Tensor:
    """The box around each object's pixels: labels [F, size, size] to [F, MAX_OBJECTS, 4]."""
    size = labels.shape[-1]
    visible = labels[:, None] == torch.arange(1, MAX_OBJECTS + 1, device=labels.device)[:, None, None]
    spans = torch.stack([visible.any(dim=3), visible.any(dim=2)], dim=2).to(torch.uint8)
    boxes = torch.cat([spans.argmax(dim=3), size - spans.flip(3).argmax(dim=3)], dim=2) / size
    return boxes * spans.amax(dim=(2, 3))[..., None]
