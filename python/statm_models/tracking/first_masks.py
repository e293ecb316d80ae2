"""What a conditioned tracker is told of each object: its box and its mask, in the first frame that shows it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.data.annotated.video import AnnotatedVideo
from statm_models.data.labels import VOID, are_dense, boxes_of, objects_in
from statm_models.data.mask_files import MaskFiles
from statm_models.tracking.inputs import Conditioning
from statm_models.tracking.tracker import TrackerConfig


class FirstSight(NamedTuple):
    """An object in the first annotated frame that shows it."""

    frame: int
    box: Tensor  # [4], (top, left, bottom, right) in [0, 1]
    mask: Tensor  # bool [size, size]


class Entrances(NamedTuple):
    """A video's objects, as a model takes them."""

    objects: list[int]  # the number of each slot's object. Slot 0 is the background's, and has 0
    by_frame: dict[int, Conditioning]  # for frame 0, and each later one where objects enter; all others are zeros


def first_sights(labelled_frames: Iterable[tuple[int, Tensor]], size: int) -> dict[int, FirstSight]:
    """Each object by its number, from frames' indices and labels, in order. `size` is the model's."""
    sights: dict[int, FirstSight] = {}
    for frame, labels in labelled_frames:
        entering = [number for number in objects_in(labels) if number not in sights]
        for number, box in zip(entering, boxes_of(labels, entering), strict=True):
            sights[number] = FirstSight(frame, box, _shrunk((labels == number).numpy(), size))
    return sights


def annotated_sights(video: AnnotatedVideo, size: int) -> dict[int, FirstSight]:
    """The `first_sights` of a data set's video."""
    if not video.annotated:
        raise ValueError(f"video {video.name} has no masks, and this model starts from its objects' first ones")
    labelled_frames = ((index, video.labels(index)) for index in video.annotated)
    return first_sights(((index, labels) for index, labels in labelled_frames if labels is not None), size)


def read_first_masks(path: Path, height: int, width: int, size: int) -> dict[int, FirstSight]:
    """The objects in an image of object numbers, grey levels or colours, for frames of that height and width."""
    labels = torch.from_numpy(MaskFiles({0: path}).labels(0, height, width))
    sights = first_sights([(0, labels)], size)
    if not sights:
        raise ValueError(f"{path}: marks no object")
    return sights


def entrances(sights: dict[int, FirstSight], config: TrackerConfig, slots: int = 0) -> Entrances:
    """The boxes or masks that this model starts from, for at least so many `slots`.

    Object k takes slot k, unless that would leave very many slots empty.
    """
    objects = list(range(max(sights, default=0) + 1)) if are_dense(sights) else [0, *sorted(sights)]
    objects += [VOID] * (slots - len(objects))
    by_frame: dict[int, Conditioning] = {}
    for frame in {0, *(sight.frame for sight in sights.values())}:
        entering = {objects.index(number) - 1: sight for number, sight in sights.items() if sight.frame == frame}
        if config.first_slots == "masks":
            masks = torch.zeros(1, len(objects) - 1, config.size, config.size, dtype=torch.bool)
            for index, sight in entering.items():
                masks[0, index] = sight.mask
            by_frame[frame] = {"masks": masks}
        else:
            boxes = torch.zeros(1, len(objects) - 1, 4)
            for index, sight in entering.items():
                boxes[0, index] = sight.box
            by_frame[frame] = {"boxes": boxes}
    return Entrances(objects, by_frame)


def _shrunk(mask: np.ndarray, size: int) -> Tensor:
    """The mask at the model's size. An object too small for that keeps one pixel."""
    small = np.array(Image.fromarray(mask).resize((size, size), Image.Resampling.NEAREST))
    if not small.any():
        height, width = mask.shape
        rows, columns = np.nonzero(mask)
        cells = rows * size // height * size + columns * size // width
        small.flat[np.bincount(cells).argmax()] = True
    return torch.from_numpy(small != 0)
