"""One video of an annotated data set, whatever its layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from statm_models.data.video import Frame, iter_images


class Annotations(Protocol):
    """A video's true masks."""

    @property
    def frames(self) -> Sequence[int]:
        """The indices of the frames that have one, in order."""

    def labels(self, frame: int, height: int, width: int) -> np.ndarray:
        """uint8 [height, width], for one of `frames`."""

    def digest(self) -> str:
        """Changes if the masks do."""


@dataclass(frozen=True)
class AnnotatedVideo:
    """Frames and masks are read on demand."""

    name: str
    frames: list[Path]
    annotations: Annotations
    # As in YouTube-VOS's validation set, where a mask shows only the objects that enter. It cannot be scored against.
    first_masks_only: bool = False

    @property
    def annotated(self) -> Sequence[int]:
        """The indices of the frames that have a mask, in order."""
        return self.annotations.frames

    @cached_property
    def size(self) -> tuple[int, int]:
        """The frames' (height, width)."""
        _, height, width = next(iter_images(self.frames)).pixels.shape
        return height, width

    def iter_frames(self, start: int = 0, stop: int | None = None) -> Iterator[Frame]:
        """Those frames, one at a time."""
        files = self.frames[start:stop]
        for file, frame in zip(files, iter_images(files), strict=True):
            _, height, width = frame.pixels.shape
            if (height, width) != self.size:
                raise ValueError(f"{file}: is {width}x{height}, but the first frame is {self.size[1]}x{self.size[0]}")
            yield frame

    def labels(self, frame: int) -> Tensor | None:
        """uint8 [height, width]: 0 is the background, k object k and 255 void. None if that frame has no mask."""
        if frame not in self.annotated:
            return None
        return torch.from_numpy(self.annotations.labels(frame, *self.size))


class Split(NamedTuple):
    """The videos of one split."""

    description: str
    videos: list[AnnotatedVideo]


# What a layout offers: a reader for each split, by its name.
SplitReaders = dict[str, Callable[[], Split]]
# The name of the one split of a data set that has no others.
WHOLE = "all"
