"""The JSON file in which a user gives a video's boxes."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from statm_models.data.action_genome_names import plain
from statm_models.data.video import iter_frames
from statm_models.families.stket.config import PERSON, STKETConfig
from statm_models.families.stket.protocols import Given
from statm_models.util.files import json_of
from statm_models.util.validation import validated

_MAX_PER_FRAME = 100


@dataclass(frozen=True)
class _Entry:
    frame: int
    box: tuple[float, float, float, float]
    label: str | None = None


class _Box(NamedTuple):
    corners: tuple[float, float, float, float]
    label: int

    @property
    def diagonal(self) -> float:
        x1, y1, x2, y2 = self.corners
        return math.hypot(x2 - x1, y2 - y1)


def read_boxes(path: Path, config: STKETConfig) -> dict[int, Given]:
    """The checked boxes of each frame, by its number in the video. The person's comes first."""
    classes = {
        plain(word): number for number, name in enumerate(config.class_labels) for word in (*name.split("/"), name)
    }
    frames: dict[int, list[_Box]] = defaultdict(list)
    with json_of(path) as entries:
        for entry in validated(list[_Entry], entries):
            x1, y1, x2, y2 = entry.box
            if entry.frame < 0 or not (x1 <= x2 and y1 <= y2 and max(map(abs, entry.box)) < 1 << 16):
                raise ValueError(f"frame {entry.frame}: frames count from 0, and a box is [x1, y1, x2, y2] in pixels")
            label = classes.get(plain(entry.label or ""), 0)
            if config.protocol == "predcls" and not label:
                raise ValueError(
                    f"predcls needs a label from {', '.join(config.class_labels[1:])}; got {entry.label!r}"
                )
            frames[entry.frame].append(_Box(entry.box, label))
        for number, boxes in frames.items():
            if len(boxes) > _MAX_PER_FRAME:
                raise ValueError(f"frame {number} has more than {_MAX_PER_FRAME} boxes")
            if config.protocol == "predcls" and [box.label for box in boxes].count(PERSON) != 1:
                raise ValueError(f"frame {number} must have exactly one person")
            boxes.sort(key=lambda box: box.label != PERSON)
        if all(box.diagonal <= math.sqrt(2) for boxes in frames.values() for box in boxes):
            raise ValueError("it has no box larger than a pixel; boxes are in pixels, and not fractions of the frame")
    return {
        number: Given(np.array([box.corners for box in boxes], np.float32), np.array([box.label for box in boxes]))
        for number, boxes in frames.items()
    }


def expect_boxes_in_video(given: Mapping[int, Given], video: str | os.PathLike[str]) -> None:
    """Raise if a box lies outside its frame, or a frame past the video's end.

    It decodes the video up to the last boxes, which takes far less time than the detector would lose.
    """
    last = max(given)
    number = 0
    for number, frame in enumerate(iter_frames(video)):
        _, height, width = frame.pixels.shape
        for box in given[number].boxes.tolist() if number in given else ():
            x1, y1, x2, y2 = box
            if x2 < 0 or y2 < 0 or x1 >= width or y1 >= height:
                raise ValueError(
                    f"frame {number}: the box {box} lies outside {video}, which is {width}x{height}; "
                    "boxes are in the video's own pixels"
                )
        if number == last:
            return
    raise ValueError(f"there are boxes for frame {last}, but {video} ends at frame {number}")
