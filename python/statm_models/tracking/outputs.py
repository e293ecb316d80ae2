"""The files of a segmented video: an overlay, masks, arrays such as the slots, and a summary."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.data.inputs_to_segment import Inputs, NamedVideo
from statm_models.data.video import Frame
from statm_models.data.video_writer import video_writer
from statm_models.util.files import GrowingArray, atomic, expect_free, remove
from statm_models.util.pictures import palette
from statm_models.util.progress import log

FORMAT_VERSION = 1
MAX_SLOTS = 255  # labels are written as bytes
_ANNOTATIONS = "Annotations"
_VIDEOS = "videos"


class Destination(NamedTuple):
    """Where one video's files go."""

    folder: Path  # for the overlay, the arrays and the summary
    masks: Path | None  # for each pixel's slot, in files named after the frame's index
    annotations: Path | None  # for each pixel's object, as the evaluators of DAVIS and YouTube-VOS read it
    frames: Sequence[Path] | None  # that the annotations are named after; None for a video file


def expect_few_slots(slots: int) -> None:
    """Raise unless a byte can tell so many slots and the background apart."""
    if slots > MAX_SLOTS:
        raise ValueError(f"{slots:,} slots exceed the limit of {MAX_SLOTS}, as masks hold a byte for each pixel")


def write_segmentations(
    inputs: Inputs, out: Path, segment_one: Callable[[NamedVideo, Destination], Mapping[str, Any]]
) -> dict[str, Any]:
    """Make the new folder `out`, and return its summary. One of several videos that fails is named, and left out.

    Args:
        segment_one: writes a video's files through a `segmentation_writer`, and returns what `summarize` gave.
    """
    expect_free(out)
    with atomic(out) as partial:
        if inputs.alone:
            (video,) = inputs.videos
            summary = segment_one(video, destination(partial, video.name, video.frames, alone=True))
        else:
            summary = _write_several(inputs, partial, segment_one)
    return {"folder": str(out), **summary}


def _write_several(
    inputs: Inputs, out: Path, segment_one: Callable[[NamedVideo, Destination], Mapping[str, Any]]
) -> dict[str, object]:
    summaries = {}
    faults = list(inputs.unreadable)
    for video in inputs.videos:
        try:
            summaries[video.name] = segment_one(video, destination(out, video.name, video.frames, alone=False))
        except ValueError as error:
            faults.append(str(error))
            remove(out / _ANNOTATIONS / video.name)
            remove(out / _VIDEOS / video.name)
    named = "; ".join(list(dict.fromkeys(faults))[:10])
    if not summaries:
        raise ValueError(named)
    if faults:
        log.warning(f"left out {len(faults):,} of {len(faults) + len(summaries):,} videos: {named}")
    frames = sum(summary["frames"] for summary in summaries.values())
    slots = max(summary["slots"] for summary in summaries.values())
    return write_summary(out, {"videos": list(summaries), "frames": frames, "slots": slots, "skipped": faults})


def destination(out: Path, name: str, frames: Sequence[Path] | None, alone: bool) -> Destination:
    """The places in the folder `out` for the video of that name, which is `alone` or one of several."""
    annotations = out / _ANNOTATIONS / name
    if frames is not None and len({frame.stem for frame in frames}) < len(frames):
        raise ValueError(f"{frames[0].parent}: several frames have one name, so their masks would replace each other")
    if alone:
        return Destination(out, out / "masks", None if frames is None else annotations, frames)
    return Destination(out / _VIDEOS / name, None, annotations, frames)


def write_summary(folder: Path, summary: Mapping[str, object]) -> dict[str, object]:
    """Write `summary.json`, and return its content."""
    content = {"format_version": FORMAT_VERSION, **summary}
    (folder / "summary.json").write_text(json.dumps(content, indent=1))
    return content


class SegmentationWriter:
    """Appends to one video's files. `segmentation_writer` makes one."""

    def __init__(self, to: Destination, slots: int, objects: Sequence[int] | None, stack: ExitStack) -> None:
        expect_few_slots(slots)
        for folder in (to.folder, to.masks, to.annotations):
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
        self.frames = 0
        self._to = to
        self._stack = stack
        self._size = (0, 0)
        self._arrays: dict[str, GrowingArray] = {}
        self._overlay = stack.enter_context(video_writer(to.folder / "overlay.mp4"))
        self._slot_colours = palette(slots).numpy()
        # Evaluators ignore label 0, and a slot that found its own object is no background.
        self._objects = np.array(range(1, slots + 1) if objects is None else objects, np.uint8)
        self._object_colours = np.zeros((256, 3), np.uint8)
        self._object_colours[self._objects] = self._slot_colours
        self._object_colours[0] = 0

    def add_frame(self, frame: Frame, labels: Tensor) -> None:
        """`labels` [height, width] holds each pixel's slot, at the frame's size."""
        slots = labels.to("cpu", torch.uint8).numpy()
        index_name = f"{self.frames:06}"
        image = _with_palette(slots, self._slot_colours)
        if self._to.masks is not None:
            _save(image, self._to.masks / f"{index_name}.png")
        if self._to.annotations is not None:
            name = index_name if self._to.frames is None else self._to.frames[self.frames].stem
            _save(_with_palette(self._objects[slots], self._object_colours), self._to.annotations / f"{name}.png")
        half_colours = torch.from_numpy(np.asarray(image.convert("RGB")) // 2).movedim(2, 0)
        self._overlay(frame.pixels // 2 + half_colours, frame.seconds)
        self._size = slots.shape
        self.frames += 1

    def extend(self, name: str, rows: Tensor) -> None:
        """Append rows [T, ...] to the float32 array NAME.npy, such as "slots"."""
        if name not in self._arrays:
            self._arrays[name] = GrowingArray(self._stack.enter_context((self._to.folder / f"{name}.npy").open("wb")))
        self._arrays[name].extend(rows.float().cpu().numpy())

    def summarize(self, **settings: object) -> dict[str, object]:
        """Write the video's `summary.json`, with its sizes and those settings, and return its content."""
        height, width = self._size
        sizes = {"frames": self.frames, "height": height, "width": width, "slots": len(self._objects)}
        return write_summary(self._to.folder, {**sizes, "objects": self._objects.tolist(), **settings})


@contextmanager
def segmentation_writer(
    to: Destination, slots: int, objects: Sequence[int] | None = None
) -> Iterator[SegmentationWriter]:
    """A writer for one video, whose files are closed at the end of the block.

    Args:
        objects: for a conditioned model, the number of each slot's object; 0 for the background.
    """
    with ExitStack() as stack:
        yield SegmentationWriter(to, slots, objects, stack)


def _with_palette(labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    image = Image.fromarray(labels)
    image.putpalette(colours.tobytes())
    return image


def _save(image: Image.Image, path: Path) -> None:
    image.save(path, bits=8, compress_level=1)
