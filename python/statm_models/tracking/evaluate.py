"""Scoring a tracker's segmentations, with the frames of each video or clip pooled."""

import math
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.toolkit import expect_choice
from statm_models.commands.evaluate import Scores, Session, defined_mean
from statm_models.data.clevrer import Clevrer
from statm_models.data.clip import Videos
from statm_models.data.sources import data_set
from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import mean_iou
from statm_models.metrics.overlaps import overlaps
from statm_models.tracking.inputs import hint_fields, hints, model_inputs
from statm_models.tracking.tracker import Tracker
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import tracked

# STEVE's evaluation starts afresh this often.
_STEVE_CLIP = 6


def evaluate(
    model: Tracker, session: Session, *, split: str = "validation", frames: int | None = None, skip_first: bool = False
) -> Scores:
    return _scores(model, session, split, frames, int(skip_first), None)


def evaluate_in_clips(
    model: Tracker,
    session: Session,
    *,
    split: str = "validation",
    frames: int | None = None,
    skip_first: bool = False,
    clip_frames: int = _STEVE_CLIP,
) -> Scores:
    return _scores(model, session, split, frames, int(skip_first), clip_frames)


def _scores(model: Tracker, session: Session, split: str, frames: int | None, first: int, clip: int | None) -> Scores:
    config, videos = model.config, data_set(session.data, split, model.config.size)
    if isinstance(videos, Clevrer):
        raise ValueError(
            "CLEVRER's masks have no identities across frames, so only its own extractors are scored on it"
        )
    frames = videos.frames if frames is None else frames
    expect_choice("frames", frames, range(1 + first, (videos.most_frames or videos.frames) + 1))
    clip = frames if clip is None else min(clip, frames)
    expect_choice("clip_frames", clip, [length for length in range(1 + first, frames + 1) if frames % length == 0])
    batch_size = session.batch_size or (32 if session.device.type == "cuda" else 4)
    count, found = math.ceil(len(videos) / batch_size), []
    read = partial(_batch, videos, config, frames, clip, batch_size)
    with closing(read_ahead(read, count, session.workers, session.device)) as batches:
        for batch in tracked(batches, "Evaluating", count):
            padded = not batch["counted"].all()
            batch = {name: x.to(session.device, non_blocking=True) for name, x in batch.items()}
            tracks = model.track(batch["video"], **hints(batch, config))
            predicted, true = model.labels(tracks)[:, first:], batch["labels"][:, first:]
            counted = batch["counted"][:, first:, None, None].expand_as(true) if padded else None
            shown = ~tracks.state.absent[:, 1:].cpu().numpy() if config.hinted else [None] * len(true)
            for table, hinted in zip(overlaps(true, predicted, counted), shown, strict=True):
                found.append((rand_index(table), rand_index(table[1:]), mean_iou(table, hinted)))
    pooled = "each video" if clip == frames else f"each of a video's {frames // clip} clips, which start afresh"
    protocol = {
        "data": videos.description,
        "frames": f"{first + 1} to {clip}, pooled in {pooled}",
        **described(model, tracks.slots.shape[2], tracks.state.memory),
        "miou": "objects only; "
        + ("those with a hint, each against its own slot" if config.hinted else "best matching"),
    }
    metrics = dict(zip(("ari", "fg_ari", "miou"), map(defined_mean, zip(*found, strict=True)), strict=True))
    return Scores({"videos": len(found) // (frames // clip)}, metrics, protocol)


def described(model: Tracker, slots: int, memory: Any) -> dict[str, Any]:
    config = model.config
    capacity = "no memory" if memory is None else config.capacity or "unlimited"
    return {
        "size": config.size,
        "first_slots": config.first_slots,
        "slots": slots,
        "capacity": capacity,
        "iterations": config.iterations,
    }


def _batch(videos: Videos, config: Any, frames: int, clip: int, batch_size: int, number: int) -> dict[str, Tensor]:
    examples = []
    for index in range(len(videos))[number * batch_size : (number + 1) * batch_size]:
        whole = videos.read(index, frames, hint_fields(config) | {"labels"}).resized(config.size)
        clips = (whole.between(start, start + clip) for start in range(0, frames, clip))
        examples += [model_inputs(each, config) | {"labels": each.labels} for each in clips]
    return default_collate(examples)
