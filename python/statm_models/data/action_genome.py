"""Action Genome as it lies on disk."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.data.action_genome_names import OBJECTS, PREDICATES, plain
from statm_models.data.plain_pickle import read_pickle
from statm_models.data.video import read_video, resize_frames
from statm_models.metrics.recall import Graph
from statm_models.util.files import errors_named

PERSONS_FILE = "annotations/person_bbox.pkl"
OBJECTS_FILE = "annotations/object_bbox_and_relationship.pkl"
_KEY = re.compile(r"(?P<video>[\w-][\w.-]*)/(?P<frame>\d+)\.png")
_CLASSES = {plain(name): number for number, name in enumerate(OBJECTS, 1)}
_PREDICATES = {plain(name): number for number, name in enumerate(PREDICATES)}
_RELATIONS = ("attention_relationship", "spatial_relationship", "contacting_relationship")
_MIN_FRAMES = 3
_MIN_BOX_SIDE = 16
_MAX_SIDE = 1 << 14
# Allows for the rounding of a resized frame's sides.
_ASPECT_TOLERANCE = 0.02


class Annotated(NamedTuple):
    """One video's annotated frames, and its true graph."""

    name: str
    frames: list[Path]
    truth: Graph  # each frame's boxes start with the person's
    sizes: list[tuple[int, int]]  # of each frame: the width and height that its boxes refer to


class _Object(NamedTuple):
    box: list[float]
    label: int
    predicates: list[int]


class _Frame(NamedTuple):
    number: int
    key: str
    size: tuple[int, int]
    person: np.ndarray
    objects: list[_Object]


def is_action_genome(root: Path) -> bool:
    """Whether `root` is laid out as Action Genome is."""
    return (root / "annotations").is_dir()


def read_split(root: Path, split: str, drop_small: bool) -> list[Annotated]:
    """The videos of a split with three or more frames that show a person and an object, and only those frames.

    Args:
        drop_small: leave out objects with a side under 16 pixels, as SGCls and SGDet do.
    """
    if split not in ("train", "test"):
        raise ValueError(f"Action Genome has the splits train and test, and no {split!r}")
    persons = _read_annotations(root / PERSONS_FILE)
    objects = _read_annotations(root / OBJECTS_FILE)
    videos = defaultdict(list)
    for key, entries in objects.items():
        try:
            if not (match := _KEY.fullmatch(key)):
                raise ValueError("that is not the name of a frame")
            if not entries or entries[0]["metadata"]["set"] != split:
                continue
            visible = list(_objects(entries, drop_small))
            person = np.asarray(persons[key]["bbox"], np.float32)
            if not (np.isfinite(person).all() and all(math.isfinite(sum(each.box)) for each in visible)):
                raise ValueError("a box is not finite")
            if visible and len(person):
                width, height = np.asarray(persons[key]["bbox_size"], np.int64).tolist()
                if not 0 < min(width, height) <= max(width, height) <= _MAX_SIDE:
                    raise ValueError(f"its bbox_size is {width}x{height}")
                frame = _Frame(int(match["frame"]), key, (width, height), person.reshape(-1, 4)[0], visible)
                videos[match["video"]].append(frame)
        except (ValueError, KeyError, TypeError, IndexError, AttributeError, OverflowError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise ValueError(f"{root / 'annotations'}: frame {key!r:.80} is damaged: {cause}") from None
    return [
        _annotated(root, name, sorted(videos[name], key=lambda frame: frame.number))
        for name in sorted(videos)
        if len(videos[name]) >= _MIN_FRAMES
    ]


def expect_frames(video: Annotated) -> None:
    """Raise unless each frame is a picture of the annotated shape, at any scale. Only headers are read."""
    for file, (width, height) in zip(video.frames, video.sizes, strict=True):
        if not file.is_file():
            raise FileNotFoundError(f"{file}: no such file; Action Genome's own tool dumps the frames of its videos")
        with errors_named(file, "{}", OSError, Image.DecompressionBombError), Image.open(file) as image:
            if not math.isclose(image.width * height, image.height * width, rel_tol=_ASPECT_TOLERANCE):
                raise ValueError(
                    f"is {image.width}x{image.height}, but its boxes are of a {width}x{height} frame; "
                    "dump the frames without cropping, padding or stretching them"
                )


def read_frames(video: Annotated) -> Iterator[Tensor]:
    """Each annotated frame, uint8 [3, height, width], at the size that the boxes refer to."""
    for file, (width, height) in zip(video.frames, video.sizes, strict=True):
        frame = read_video(file)[:1]
        if frame.shape[2:] != (height, width):
            frame = resize_frames(frame.float(), height, width).round().to(torch.uint8)
        yield frame[0]


def _read_annotations(path: Path) -> Mapping[str, Any]:
    return _read(path, path.stat().st_mtime_ns)


@lru_cache(2)
def _read(path: Path, modified: int) -> Mapping[str, Any]:
    if not isinstance(content := read_pickle(path), dict):
        raise ValueError(f"{path}: holds no dictionary of frames")
    return content


def _objects(entries: list[dict[str, Any]], drop_small: bool) -> Iterator[_Object]:
    for entry in entries:
        if entry["visible"]:
            x, y, width, height = np.asarray(entry["bbox"], np.float64).tolist()
            if not drop_small or min(width, height) >= _MIN_BOX_SIDE:
                held = [_PREDICATES[plain(name)] for group in _RELATIONS for name in entry[group]]
                yield _Object([x, y, x + width, y + height], _CLASSES[plain(entry["class"])], held)


def _annotated(root: Path, name: str, frames: list[_Frame]) -> Annotated:
    boxes: list[np.ndarray | list[float]] = []
    box_frame = []
    labels = []
    pairs = []
    for number, frame in enumerate(frames):
        person_index = len(boxes)
        boxes += [frame.person, *(each.box for each in frame.objects)]
        labels += [_CLASSES["person"], *(each.label for each in frame.objects)]
        box_frame += [number] * (1 + len(frame.objects))
        pairs += [(person_index, index) for index in range(person_index + 1, len(boxes))]
    targets = np.zeros((len(pairs), len(PREDICATES)), np.uint8)
    for row, each in enumerate(each for frame in frames for each in frame.objects):
        for predicate in each.predicates:
            targets[row, predicate] = 1
    truth = Graph(np.array(boxes, np.float32), np.array(box_frame), np.array(labels), np.array(pairs), targets)
    return Annotated(name, [root / "frames" / frame.key for frame in frames], truth, [frame.size for frame in frames])
