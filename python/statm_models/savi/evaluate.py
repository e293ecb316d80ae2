"""Scoring a SAVi model's segmentations."""

import math
import statistics
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

from statm_kernels.ops.checks import expect_choice
from statm_models.data.clip import Videos
from statm_models.data.sources import annotated_videos
from statm_models.evaluation import Scores, Session
from statm_models.loading import read_ahead
from statm_models.metrics.ari import rand_index
from statm_models.metrics.iou import mean_iou
from statm_models.metrics.overlaps import overlaps
from statm_models.progress import tracked
from statm_models.savi.config import SAViConfig
from statm_models.savi.inputs import hint_fields, hints, model_inputs
from statm_models.savi.model import SAVi


def evaluate(
    model: SAVi, session: Session, *, split: str = "validation", frames: int | None = None, skip_first: bool = False
) -> Scores:
    config, videos = model.config, annotated_videos(session.data, split, model.config.size)
    frames, first = videos.frames if frames is None else frames, int(skip_first)
    expect_choice("frames", frames, range(1 + first, videos.frames + 1))
    batch_size = session.batch_size or (32 if session.device.type == "cuda" else 4)
    count, found = math.ceil(len(videos) / batch_size), []
    read = partial(_batch, videos, config, frames, batch_size)
    with closing(read_ahead(read, count, session.workers, session.device)) as batches:
        for batch in tracked(batches, "Evaluating", count):
            batch = {name: x.to(session.device, non_blocking=True) for name, x in batch.items()}
            given = hints(batch, config)
            tracks = model.track(batch["video"], **given)
            predicted, true = model.labels(tracks)[:, first:], batch["labels"][:, first:]
            counted = None if batch["counted"].all() else batch["counted"][:, first:, None, None].expand_as(true)
            shown = ~tracks.state.absent[:, 1:].cpu().numpy() if given else [None] * len(true)
            for table, hinted in zip(overlaps(true, predicted, counted), shown, strict=True):
                found.append((rand_index(table), rand_index(table[1:]), mean_iou(table, hinted)))
    metrics = {
        name: _mean(scores) for name, scores in zip(("ari", "fg_ari", "miou"), zip(*found, strict=True), strict=True)
    }
    protocol: dict[str, Any] = {
        "data": videos.description,
        "frames": f"{first + 1} to {frames}, pooled in each video",
        "size": config.size,
        "first_slots": config.first_slots,
        "slots": tracks.slots.shape[2],
        "capacity": "no memory" if config.fusion == "none" else config.capacity or "unlimited",
        "iterations": config.iterations,
        "miou": "objects only; " + ("those with a hint, each against its own slot" if given else "best matching"),
    }
    return Scores({"videos": len(found)}, metrics, protocol)


def _batch(videos: Videos, config: SAViConfig, frames: int, batch_size: int, number: int) -> dict[str, Tensor]:
    indices = range(len(videos))[number * batch_size : (number + 1) * batch_size]
    clips = (videos.read(index, frames, hint_fields(config) | {"labels"}).resized(config.size) for index in indices)
    return default_collate([model_inputs(clip, config) | {"labels": clip.labels} for clip in clips])


def _mean(scores: tuple[float, ...]) -> float | None:
    defined = [score for score in scores if not math.isnan(score)]
    return statistics.fmean(defined) if defined else None
