"""What a trained demo has to show."""

from typing import NamedTuple

from torch import Tensor


class Result(NamedTuple):
    """A summary to print, and the clips to animate."""

    summary: str
    video: Tensor  # uint8 [B, T, 3, height, width]
    labels: Tensor  # [B, T, height, width]
    seconds_per_frame: float
