"""Scoring rollouts, step by step."""

import math
import os
from collections import defaultdict
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from statm_kernels.toolkit import expect_positive
from statm_models.commands.evaluate import Scores, Session, defined_mean
from statm_models.data.clevrer import report_skipped
from statm_models.data.sources import COLLISIONS
from statm_models.families.dynamics.clips import DiscClips, StoredClips
from statm_models.families.dynamics.model import Dynamics
from statm_models.metrics.frames import image_scores, lpips_scorer, mask_scores
from statm_models.util.prefetch import read_ahead
from statm_models.util.progress import tracked

CLEVRER_HORIZON, DISC_HORIZON = 42, 10


def evaluate(
    model: Dynamics,
    session: Session,
    *,
    slots: str | os.PathLike[str] | None = None,
    split: str = "validation",
    horizon: int | None = None,
    lpips: bool = False,
) -> Scores:
    discs, decodes, burn_in = session.data == COLLISIONS, model.decoder is not None, model.config.capacity
    horizon = (DISC_HORIZON if discs else CLEVRER_HORIZON) if horizon is None else horizon
    expect_positive(horizon=horizon)
    if discs and slots is not None:
        raise ValueError(f"slots would have no effect: {COLLISIONS} has its own")
    if discs and (decodes or model.config.extractor is not None):
        raise ValueError(f"{COLLISIONS} has no frames and no extractor, and this model is for an extractor's slots")
    if lpips and not decodes:
        raise ValueError("lpips compares frames, and this model has no decoder")
    wanted, folder = {"video", "labels"} if decodes else set(), None if slots is None else os.fspath(slots)
    clips: Any = (
        DiscClips(model, split, horizon)
        if discs
        else StoredClips(model, session.data, folder, split, horizon, wanted, None)
    )
    perceptual = lpips_scorer(session.device) if lpips else None
    batch_size = session.batch_size or (8 if decodes else 256)
    count, found = math.ceil(len(clips) / batch_size), defaultdict(list)
    with closing(read_ahead(partial(_batch, clips, batch_size), count, session.workers, session.device)) as batches:
        for batch, failures in tracked(batches, "Evaluating", count):
            for error in failures:
                report_skipped(ValueError(error))
            if not batch:
                continue
            batch = {name: x.to(session.device) for name, x in batch.items()}
            predicted = model.rollout(batch["slots"][:, :burn_in], horizon).float()
            scores = _slot_errors(batch["slots"], predicted, batch.get("after_collision"))
            if decodes:
                masks, frames = model.decode(predicted.flatten(0, 1))
                true = batch["video"].flatten(0, 1)
                scores |= image_scores(true, frames) | mask_scores(batch["labels"].flatten(0, 1), masks)
                scores |= {"lpips": perceptual(true, frames)} if perceptual else {}
            for name, score in scores.items():
                found[name].append(score.cpu().double().view(len(predicted), horizon, -1))
    if not found:
        raise ValueError(f"{session.data}: no video of its {split} split could be read with its masks")
    joined = {name: torch.cat(parts) for name, parts in found.items()}
    by_step = {name: [defined_mean(step.flatten().tolist()) for step in x.unbind(1)] for name, x in joined.items()}
    protocol = {
        "data": clips.description,
        "steps": f"{horizon} after a burn-in of {burn_in}, each {model.config.stride} frames; scored one by one",
        "slot errors": "mean squared; constant velocity continues the burn-in's last step",
    }
    metrics = {name: defined_mean(x.flatten().tolist()) for name, x in joined.items()}
    return Scores({"videos": len(joined["slot_mse"])}, metrics, protocol, {"by_step": by_step})


def _batch(clips: Any, batch_size: int, number: int) -> tuple[dict[str, Tensor], list[str]]:
    examples, failures = [], []
    for index in range(len(clips))[number * batch_size : (number + 1) * batch_size]:
        try:
            examples.append(clips.example(index))
        except ValueError as error:
            failures.append(str(error))
    return clips.collate(examples) if examples else {}, failures


def _slot_errors(clip: Tensor, predicted: Tensor, after_collision: Tensor | None) -> dict[str, Tensor]:
    """Each [B, steps, N]."""
    given, true = clip[:, : -predicted.shape[1]], clip[:, -predicted.shape[1] :]
    steps = torch.arange(1, true.shape[1] + 1, device=clip.device)[:, None, None]
    coasting = given[:, -1:] + steps * (given[:, -1:] - given[:, -2:][:, :1])
    errors = {"slot_mse": predicted - true, "constant_velocity_mse": coasting - true}
    errors = {name: error.square().mean(dim=3) for name, error in errors.items()}
    if after_collision is None:
        return errors
    return errors | {f"{name}_after_collision": x.masked_fill(~after_collision, math.nan) for name, x in errors.items()}
