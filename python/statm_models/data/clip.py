"""A clip with its ground truth, the data sets that give clips, and SAVi's preprocessing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MIN_CROP_AREA = 0.75
ResizeMode = Literal["bilinear", "bicubic"]


class Crop(NamedTuple):
    """A rectangle of a frame, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Clip(NamedTuple):
    """T frames of a video, with whatever ground truth was asked for."""

    video: Tensor  # [T, 3, H, W] in [0, 1]
    counted: Tensor  # bool [T]; False for frames that only pad
    boxes: Tensor | None = None  # [T, M, 4], (top, left, bottom, right) in [0, 1]; zeros where an object does not show
    labels: Tensor | None = None  # uint8 [T, H, W]; 0 is the background, k the object of box k - 1, 255 void
    flow: Tensor | None = None  # [T, 2, H, W], backward, in pixels (down, right)
    depth: Tensor | None = None  # [T, 1, H, W]

    def padded(self, frames: int) -> "Clip":
        """The clip lengthened to `frames` with zeros, which are not `counted`."""
        if len(self.video) == frames:
            return self
        return Clip._make(x if x is None else torch.cat([x, x.new_zeros(frames - len(x), *x.shape[1:])]) for x in self)

    def between(self, start: int, end: int) -> "Clip":
        """The frames from `start` up to `end`."""
        return Clip._make(x if x is None else x[start:end] for x in self)

    def cropped(self, crop: Crop) -> "Clip":
        """That part of every frame. Boxes follow, and those that fall outside become zeros."""
        rows = slice(crop.top, crop.top + crop.height)
        columns = slice(crop.left, crop.left + crop.width)
        images = {name: getattr(self, name) for name in ("video", "labels", "flow", "depth")}
        clip = self._replace(**{name: x[..., rows, columns] for name, x in images.items() if x is not None})
        if self.boxes is None:
            return clip
        height, width = self.video.shape[2:]
        sides = torch.tensor([height, width] * 2)
        corner = torch.tensor([crop.top, crop.left] * 2)
        extent = torch.tensor([crop.height, crop.width] * 2)
        boxes = ((self.boxes * sides - corner) / extent).clamp(0, 1)
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(dim=2, keepdim=True)
        return clip._replace(boxes=boxes * has_area)

    def mirrored(self) -> "Clip":
        """The clip with left and right swapped."""
        images = {name: getattr(self, name) for name in ("video", "labels", "flow", "depth")}
        clip = self._replace(**{name: x.flip(-1) for name, x in images.items() if x is not None})
        if clip.flow is not None:
            clip.flow[:, 1].neg_()
        if self.boxes is None:
            return clip
        top, left, bottom, right = self.boxes.unbind(2)
        shows = self.boxes.any(dim=2, keepdim=True)
        return clip._replace(boxes=torch.stack([top, 1 - right, bottom, 1 - left], dim=2) * shows)

    def resized(self, size: int, mode: ResizeMode = "bilinear") -> "Clip":
        """The clip at size x size, with no antialiasing, as the published models were trained.

        `mode` is for the video. Flow and depth are resized bilinearly.
        """
        height, width = self.video.shape[2:]
        if height == width == size:
            return self
        bilinear = partial(functional.interpolate, size=size, mode="bilinear")
        video = functional.interpolate(self.video, size, mode=mode)
        clip = self._replace(video=video.clamp_(0, 1) if mode == "bicubic" else video)
        if self.labels is not None:
            clip = clip._replace(labels=functional.interpolate(self.labels[None], size, mode="nearest-exact")[0])
        if self.flow is not None:
            pixel_scale = torch.tensor([size / height, size / width])[:, None, None]
            clip = clip._replace(flow=bilinear(self.flow).mul_(pixel_scale))
        if self.depth is not None:
            clip = clip._replace(depth=bilinear(self.depth))
        return clip

    def target(self, name: str) -> Tensor:
        """What a model's output of that name should be: [T, channels, H, W]."""
        if name == "rgb":
            return self.video
        return flow_to_rgb(getattr(self, name)) if name == "flow" else getattr(self, name).log1p()


class Videos(ABC):
    """One split of a data set."""

    description: str
    fingerprint: str  # changes if the videos or their order do
    content: str = ""  # a digest of the data's bytes, whatever its paths and times; empty if there is none
    provides: frozenset[str]  # the optional fields of `Clip`
    frames: int  # of a video, for evaluation
    most_frames: int | None = None  # that evaluation may ask for, if videos are drawn to any length
    max_objects = 0  # the boxes of a frame
    # Whether a video that cannot be read is reported and left out. Otherwise it is an error.
    skips_unreadable = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int, frames: int, wanted: Collection[str], start: int = 0) -> Clip:
        """Video `index` for `frames` frames from `start`, with the `wanted` optional fields of `Clip`."""

    def read_augmented(self, index: int, frames: int, wanted: Collection[str], rng: np.random.Generator) -> Clip:
        """As `read`, from anywhere in that item's video, with a random stride, crop and mirroring."""
        raise ValueError(f"augment is for real videos, and not for {self.description}")

    def number(self, index: int) -> int:
        """What stored slots know that video by."""
        return index

    def starts(self, frames: int) -> range:
        """Where training may start a window of that many frames. By default, windows do not overlap."""
        return range(0, max(self.frames - frames, 0) + 1, frames)


def window_starts(length: int, frames: int) -> list[int]:
    """Where the windows of so many frames start that cover a video. The last may overlap the one before."""
    last_start = max(length - frames, 0)
    return [min(start, last_start) for start in range(0, length, frames)]


def flow_to_rgb(flow: Tensor) -> Tensor:
    """[..., 2, H, W] in pixels to 8-bit colours in [0, 1]: the hue is the direction, and still is white."""
    rows, columns = flow.split(1, dim=-3)
    saturation = (rows.hypot(columns) * (50 / math.hypot(*flow.shape[-2:]))).clamp_(max=1)
    sixths = columns.atan2(rows) * (3 / math.pi) + 3
    # Red falls away from hue 0, and green and blue from theirs.
    lacking = torch.cat([2 - (sixths - 3).abs_(), (sixths - 2).abs_() - 1, (sixths - 4).abs_() - 1], dim=-3)
    return (255.5 * (1 - lacking.clamp_(0, 1).mul_(saturation))).floor_().div_(255)


def random_crop(height: int, width: int, rng: np.random.Generator) -> Crop:
    """SAVi++'s: at least three quarters of the frame, with an aspect ratio from 3/4 to 4/3."""
    for _ in range(100):
        ratio = rng.uniform(3 / 4, 4 / 3)
        tallest = min(height, math.ceil((width + 0.5) / ratio) - 1)
        shortest = min(round(math.sqrt(0.08 * height * width / ratio)), tallest)
        rows = int(rng.integers(shortest, tallest, endpoint=True))
        columns = min(round(ratio * rows), width)
        if rows * columns >= _MIN_CROP_AREA * height * width:
            top, left = rng.integers([max(height - rows, 1), max(width - columns, 1)]).tolist()
            return Crop(top, left, rows, columns)
    return Crop(0, 0, height, width)
