"""`segment`: track the objects of videos of any length and shape, and write what was found."""

import math
import os
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape
from torch import Tensor

from statm_models.commands.load import expect_kind, load_model
from statm_models.commands.overrides import Overrides, with_keywords
from statm_models.data.inputs_to_segment import Inputs, NamedVideo, videos_to_segment
from statm_models.data.video import Frame
from statm_models.families.discovery.model import Discovery
from statm_models.families.discovery.passes import track_video
from statm_models.tracking.first_masks import Entrances, annotated_sights, entrances, read_first_masks
from statm_models.tracking.outputs import MAX_SLOTS, Destination, segmentation_writer, write_segmentations
from statm_models.tracking.streaming import enlarged_labels, track_frames
from statm_models.tracking.tracker import Tracker, TrackerConfig
from statm_models.util.devices import device_named, inference, reseed
from statm_models.util.progress import log, with_progress

# A model that was trained with an unlimited memory relies on a clip's first frames, so it keeps as many as it can.
MAX_CAPACITY = 4096


def segment(
    checkpoint: str | os.PathLike[str],
    video: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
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
        video: a video, a folder of frames, a folder of videos, or a data set in the layout of DAVIS, YouTube-VOS or
            YouTube-VIS. A data set gives a conditioned model each object, in the first frame that has its mask.
        split: of a data set. None is its validation split.
        boxes: first-frame (top, left, bottom, right) in [0, 1]. A model that needs them and gets none uses a grid.
        masks: in place of boxes, a PNG of the first frame. Its value k marks object k, or each grey level or colour
            marks an object.
        attention: also write the corrector's attention maps.
        overrides: for `load`.
        keywords: more overrides, so that `capacity=6` is short for `overrides={"capacity": 6}`.
    """
    overrides = with_keywords(overrides, keywords)
    target = device_named(device)
    folder = Path(out or f"{Path(video).resolve().stem}-segmented")
    model = load_model(checkpoint, overrides).to(target)
    inputs = videos_to_segment(Path(video), split)
    if isinstance(model, Discovery):
        if boxes is not None or masks is not None:
            raise ValueError("this model finds objects by itself, and takes no boxes or masks")
        with inference(target, precision):
            return write_segmentations(inputs, folder, partial(track_video, model, attention=attention))
    model = expect_kind(checkpoint, model, Tracker)
    first_boxes = _first_boxes(model.config, inputs, boxes, masks)
    segment_one = partial(
        _segment_one,
        model,
        boxes=first_boxes,
        masks=None if masks is None else Path(masks),
        attention=attention,
        caps_memory=model.predictor.capacity is None and "capacity" not in overrides,
    )
    with inference(target, precision):
        return write_segmentations(inputs, folder, segment_one)


def _first_boxes(
    config: TrackerConfig,
    inputs: Inputs,
    boxes: Sequence[Sequence[float]] | Tensor | None,
    masks: str | os.PathLike[str] | None,
) -> Tensor | None:
    """The boxes [1, objects, 4] that every video starts from, if any. Raises if the model cannot start."""
    if boxes is not None or masks is not None:
        if not config.conditioned:
            raise ValueError("this model finds objects by itself, and takes no boxes or masks")
        if boxes is not None and masks is not None:
            raise ValueError("give boxes or masks, not both")
        if len(inputs.videos) > 1:
            raise ValueError(
                f"boxes and masks are of one video, and there are {len(inputs.videos):,}; "
                "give each its first masks in DAVIS's layout, as Annotations/VIDEO/FRAME.png"
            )
    is_data_set = inputs.videos[0].annotated is not None
    if not config.conditioned or masks is not None or (is_data_set and boxes is None):
        return None
    if config.first_slots == "masks":
        raise ValueError("this model starts from the first frame's masks; give them as a PNG")
    if boxes is None:
        log.info("this model starts from boxes and none were given, so its slots start on a 3x3 grid")
        corners = torch.cartesian_prod(*[torch.arange(3) / 3] * 2)
        return torch.cat([corners + 1 / 24, corners + 7 / 24], dim=1)[None]
    try:
        first_boxes = torch.as_tensor(boxes, dtype=torch.float32).view(1, len(boxes), 4)
    except (ValueError, TypeError, RuntimeError):
        raise ValueError("boxes must be a list of (top, left, bottom, right), four numbers each") from None
    if len(boxes) >= MAX_SLOTS:
        raise ValueError(f"{len(boxes):,} boxes exceed the limit of {MAX_SLOTS - 1}")
    return first_boxes


def _entrances(
    config: TrackerConfig, video: NamedVideo, first: Frame, boxes: Tensor | None, masks: Path | None
) -> Entrances | None:
    """The objects that the model is told of; None for one that finds its own."""
    if boxes is not None:
        return Entrances(list(range(boxes.shape[1] + 1)), {0: {"boxes": boxes}})
    if masks is not None:
        _, height, width = first.pixels.shape
        return entrances(read_first_masks(masks, height, width, config.size), config)
    if config.conditioned and video.annotated is not None:
        return entrances(annotated_sights(video.annotated, config.size), config)
    return None


def _segment_one(
    model: Tracker,
    video: NamedVideo,
    to: Destination,
    *,
    boxes: Tensor | None,
    masks: Path | None,
    attention: bool,
    caps_memory: bool,
) -> dict[str, object]:
    frames = video.iter_frames()
    first = next(frames)
    objects, conditioning = _entrances(model.config, video, first, boxes, masks) or (None, {})
    total = video.count_frames()
    capped = caps_memory and (total or math.inf) > MAX_CAPACITY
    if caps_memory:
        # Every predictor that takes an unlimited capacity lets it be set.
        model.predictor.capacity = MAX_CAPACITY if capped else None  # type: ignore[misc]
    reseed(0, next(model.parameters()).device)  # so that random first slots do not depend on the videos before
    frames = with_progress(chain([first], frames), f"Segmenting {escape(video.name)}", total)
    chunks = track_frames(model, frames, conditioning, attention)
    first_chunk, first_tracks = next(chunks)
    with segmentation_writer(to, first_tracks.slots.shape[2], objects) as writer:
        for chunk, tracks in chain([(first_chunk, first_tracks)], chunks):
            overflows = writer.frames <= MAX_CAPACITY < writer.frames + len(chunk)
            if capped and overflows and tracks.state.memory is not None:
                log.warning(f"from here on the memory keeps the last {MAX_CAPACITY:,} frames; --capacity all keeps all")
            writer.extend("slots", tracks.slots[0])
            if attention:
                assert tracks.attention is not None
                writer.extend("attention", tracks.attention[0])
            for frame, frame_masks in zip(chunk, model.native_masks(tracks)[0], strict=True):
                writer.add_frame(frame, enlarged_labels(frame_masks, *frame.pixels.shape[1:]))
        first_boxes = conditioning.get(0, {}).get("boxes")
        return writer.summarize(
            boxes=None if first_boxes is None else first_boxes[0].tolist(), capacity=model.predictor.capacity
        )
