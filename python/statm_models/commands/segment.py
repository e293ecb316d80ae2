"""`segment`: track the objects of a video of any length and shape, and write what was found."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from statm_models.commands.load import load_kind
from statm_models.commands.overrides import Overrides, with_keywords
from statm_models.data.video import Frame, count_frames, iter_frames
from statm_models.data.video_writer import video_writer
from statm_models.tracking.first_masks import MAX_OBJECTS, read_masks
from statm_models.tracking.streaming import enlarged_labels, track_frames
from statm_models.tracking.tracker import Tracker, Tracks
from statm_models.util.devices import device_named, inference
from statm_models.util.files import GrowingArray, atomic, expect_free
from statm_models.util.pictures import palette
from statm_models.util.progress import log, with_progress

FORMAT_VERSION = 1
# A model that was trained with an unlimited memory relies on a clip's first frames, so it keeps as many as it can.
MAX_CAPACITY = 4096


def segment(
    checkpoint: str | os.PathLike[str],
    video: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    boxes: Sequence[Sequence[float]] | Tensor | None = None,
    masks: str | os.PathLike[str] | None = None,
    attention: bool = False,
    device: str | None = None,
    precision: str = "float32",
    overrides: Overrides | None = None,
    **keywords: object,
) -> dict[str, Any]:
    """Write an overlay video, masks and slots into the new folder `out`, in constant memory. Returns its summary.

    Args:
        boxes: first-frame (top, left, bottom, right) in [0, 1]. A model that needs them and gets none uses a grid.
        masks: for a model that starts from masks, a PNG of the first frame's size. Its value k marks object k, or
            each grey level or colour marks an object.
        attention: also write the corrector's attention maps.
        overrides: for `load`.
        keywords: more overrides, so that `capacity=6` is short for `overrides={"capacity": 6}`.
    """
    overrides = with_keywords(overrides, keywords)
    target = device_named(device)
    folder = Path(out or f"{Path(video).resolve().stem}-segmented")
    model = load_kind(checkpoint, Tracker, overrides).to(target)
    frames = iter_frames(video)
    first = next(frames)
    conditioning = _conditioning(model, boxes, masks, first, target)
    expect_free(folder)
    total = count_frames(video)
    capped = model.predictor.capacity is None and "capacity" not in overrides and (total or math.inf) > MAX_CAPACITY
    if capped:
        # Every predictor that takes an unlimited capacity lets it be set.
        model.predictor.capacity = MAX_CAPACITY  # type: ignore[misc]
    frames = with_progress(chain([first], frames), "Segmenting", total)
    with atomic(folder) as partial, ExitStack() as stack, inference(target, precision):
        writer = _Writer(partial, stack, attention)
        for chunk, tracks in track_frames(model, frames, conditioning, attention):
            overflows = writer.frames <= MAX_CAPACITY < writer.frames + len(chunk)
            if capped and overflows and tracks.state.memory is not None:
                log.warning(f"from here on the memory keeps the last {MAX_CAPACITY:,} frames; --capacity all keeps all")
            writer.add(chunk, tracks, model.masks(tracks)[0])
        _, height, width = chunk[0].pixels.shape
        summary = {
            "format_version": FORMAT_VERSION,
            "frames": writer.frames,
            "height": height,
            "width": width,
            "slots": tracks.slots.shape[2],
            "boxes": conditioning["boxes"][0].tolist() if "boxes" in conditioning else None,
            "capacity": model.predictor.capacity,
        }
        (partial / "summary.json").write_text(json.dumps(summary, indent=1))
    return {"folder": str(folder)} | summary


def _conditioning(
    model: Tracker,
    boxes: Sequence[Sequence[float]] | Tensor | None,
    masks: str | os.PathLike[str] | None,
    first: Frame,
    device: torch.device,
) -> dict[str, Tensor]:
    """The keywords that start the model's slots on the `first` frame."""
    kind = model.config.first_slots
    conditioning = {}
    if masks is not None:
        _, height, width = first.pixels.shape
        conditioning["masks"] = read_masks(Path(masks), height, width, model.config.size)[None].to(device)
    if boxes is None and masks is None and kind in ("boxes", "centres"):
        log.info("this model starts from boxes and none were given, so its slots start on a 3x3 grid")
        corners = torch.cartesian_prod(*[torch.arange(3) / 3] * 2)
        boxes = torch.cat([corners + 1 / 24, corners + 7 / 24], dim=1)
    if boxes is not None:
        try:
            conditioning["boxes"] = torch.as_tensor(boxes, dtype=torch.float32, device=device).view(1, len(boxes), 4)
        except (ValueError, TypeError, RuntimeError):
            raise ValueError("boxes must be a list of (top, left, bottom, right), four numbers each") from None
        if len(boxes) > MAX_OBJECTS:
            raise ValueError(f"{len(boxes):,} boxes exceed the limit of {MAX_OBJECTS}")
    if kind == "masks" and masks is None:
        raise ValueError("this model starts from the first frame's masks; give them as a PNG")
    return conditioning


class _Writer:
    """Appends chunks of frames to the output's files, which `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack, attention: bool) -> None:
        self.frames = 0
        self._masks = folder / "masks"
        self._masks.mkdir(parents=True)
        self._overlay = stack.enter_context(video_writer(folder / "overlay.mp4"))
        names = ["slots", "attention"] if attention else ["slots"]
        self._arrays = {name: GrowingArray(stack.enter_context((folder / f"{name}.npy").open("wb"))) for name in names}

    def add(self, frames: list[Frame], tracks: Tracks, masks: Tensor) -> None:
        for name, array in self._arrays.items():
            array.extend(getattr(tracks, name)[0].float().cpu().numpy())
        colours = palette(masks.shape[1]).numpy().tobytes()
        for frame, frame_masks in zip(frames, masks, strict=True):
            labels = Image.fromarray(enlarged_labels(frame_masks.float(), *frame.pixels.shape[1:]).cpu().numpy())
            labels.putpalette(colours)
            labels.save(self._masks / f"{self.frames:06}.png", bits=8, compress_level=1)
            half_colours = torch.from_numpy(np.asarray(labels.convert("RGB")) // 2).movedim(2, 0)
            self._overlay(frame.pixels // 2 + half_colours, frame.seconds)
            self.frames += 1
