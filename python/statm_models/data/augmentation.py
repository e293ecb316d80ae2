"""Random changes to clips of real video, so that a model does not learn a little footage by heart."""

import math
from typing import NamedTuple

import numpy as np

from statm_models.data.clip import Clip, Crop

# Augmented clips step through a video by up to a hundredth of its length, so that they see things move.
_MAX_STRIDE = 8
_FRAMES_PER_STRIDE = 100
# Of each side of the frame.
_SMALLEST_CROP = 0.65


class Augmentation(NamedTuple):
    """Which frames of a video a clip takes, and how it shows them."""

    start: int
    stride: int
    crop: Crop
    mirrored: bool

    def applied(self, clip: Clip) -> Clip:
        """The clip of those frames, cropped and mirrored."""
        clip = clip.cropped(self.crop)
        return clip.mirrored() if self.mirrored else clip


def random_augmentation(length: int, size: int, frames: int, rng: np.random.Generator) -> Augmentation:
    """For a clip of so many `frames`, from a video of that `length` at size x size."""
    longest_stride = min(_MAX_STRIDE, math.ceil(length / _FRAMES_PER_STRIDE), length // (2 * frames))
    stride = int(rng.integers(max(longest_stride, 1))) + 1
    start = int(rng.integers(max(length - (frames - 1) * stride, 1)))
    sides = rng.integers(math.ceil(_SMALLEST_CROP * size), size + 1, size=2)
    height, width = sides.tolist()
    top, left = rng.integers(size + 1 - sides).tolist()
    return Augmentation(start, stride, Crop(top, left, height, width), mirrored=rng.random() < 0.5)
