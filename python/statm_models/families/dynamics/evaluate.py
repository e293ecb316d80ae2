"""Scoring rollouts, step by step."""

import math
import os

import torch
from torch import Tensor

from statm_kernels.toolkit import expect_positive
from statm_models.data.sources import COLLISIONS
from statm_models.families.dynamics.clips import DiscClips, StoredClips
from statm_models.families.dynamics.model import Dynamics
from statm_models.metrics.frames import image_scores, lpips_scorer, mask_scores
from statm_models.training.scoring import Batches, Scores, Session, defined_mean, map_batches

CLEVRER_HORIZON = 42
DISC_HORIZON = 10


def evaluate(
    model: Dynamics,
    session: Session,
    *,
    slots: str | os.PathLike[str] | None = None,
    split: str = "validation",
    horizon: int | None = None,
    lpips: bool = False,
) -> Scores:
    """The errors of the slots and, with a decoder, the scores of frames and masks, over `horizon` predicted steps."""
    discs = session.data == COLLISIONS
    decodes = model.decoder is not None
    burn_in = model.config.capacity
    if horizon is None:
        horizon = DISC_HORIZON if discs else CLEVRER_HORIZON
    expect_positive(horizon=horizon)
    if discs and slots is not None:
        raise ValueError(f"slots would have no effect: {COLLISIONS} has its own")
    if discs and (decodes or model.config.extractor is not None):
        raise ValueError(f"{COLLISIONS} has no frames and no extractor, and this model is for an extractor's slots")
    if lpips and not decodes:
        raise ValueError("lpips compares frames, and this model has no decoder")
    clips: DiscClips | StoredClips
    if discs:
        clips = DiscClips(model, split, horizon)
    else:
        wanted = {"video", "labels"} if decodes else set()
        folder = None if slots is None else os.fspath(slots)
        clips = StoredClips(model, session.data, folder, split, horizon, wanted, session.load_model)
    perceptual = lpips_scorer(session.device) if lpips else None

    def score(batch: dict[str, Tensor], _: list[int]) -> dict[str, Tensor]:
        """Each [B, horizon, values of a step]."""
        batch = {name: x.to(session.device) for name, x in batch.items()}
        predicted = model.rollout(batch["slots"][:, :burn_in], horizon).float()
        scores = _slot_errors(batch["slots"], predicted, batch.get("after_collision"))
        if decodes:
            masks, frames = model.decode(predicted.flatten(0, 1))
            true = batch["video"].flatten(0, 1)
            scores |= image_scores(true, frames)
            scores |= mask_scores(batch["labels"].flatten(0, 1), masks)
            if perceptual is not None:
                scores["lpips"] = perceptual(true, frames)
        return {name: x.cpu().double().view(len(predicted), horizon, -1) for name, x in scores.items()}

    batch_size = session.batch_size or (8 if decodes else 256)
    batches = Batches(range(len(clips)), clips.example, clips.collate, batch_size, skip_unreadable=True)
    results = map_batches(score, batches, device=session.device, workers=session.workers)
    if not results:
        raise ValueError(f"{session.data}: no video of its {split} split could be read with its masks")

    joined = {name: torch.cat([result[name] for result in results]) for name in results[0]}
    by_step = {name: [defined_mean(step.flatten().tolist()) for step in x.unbind(1)] for name, x in joined.items()}
    protocol: dict[str, object] = {
        "data": clips.description,
        "steps": f"{horizon} after a burn-in of {burn_in}, each {model.config.stride} frames; scored one by one",
        "slot errors": "mean squared; constant velocity continues the burn-in's last step",
    }
    metrics = {name: defined_mean(x.flatten().tolist()) for name, x in joined.items()}
    return Scores({"videos": len(joined["slot_mse"])}, metrics, protocol, {"by_step": by_step})


def _slot_errors(clip: Tensor, predicted: Tensor, after_collision: Tensor | None) -> dict[str, Tensor]:
    """Mean squared errors of the prediction and of constant velocity, each [B, steps, N]."""
    horizon = predicted.shape[1]
    burn_in = clip[:, :-horizon]
    true = clip[:, -horizon:]
    steps = torch.arange(1, true.shape[1] + 1, device=clip.device)[:, None, None]
    last = burn_in[:, -1:]
    previous = burn_in[:, -2:][:, :1]  # the last again, if the burn-in is one step
    coasting = last + steps * (last - previous)
    errors = {"slot_mse": predicted - true, "constant_velocity_mse": coasting - true}
    errors = {name: error.square().mean(dim=3) for name, error in errors.items()}
    if after_collision is None:
        return errors
    return errors | {f"{name}_after_collision": x.masked_fill(~after_collision, math.nan) for name, x in errors.items()}
