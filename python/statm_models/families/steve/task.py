"""Training STEVE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from statm_models.data.sources import kind_of, training_videos
from statm_models.families.steve.config import STEVESettings
from statm_models.families.steve.model import STEVE
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.order import Order
from statm_models.training.task import Task
from statm_models.util.devices import reseed


def temperature(step: int, cooling_steps: int) -> float:
    return 0.55 + 0.45 * math.cos(math.pi * min(1, step / cooling_steps))


class STEVETask(Task):
    norm_order = math.inf

    def __init__(self, model: STEVE, settings: STEVESettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        videos = training_videos(data, model.config.size, settings.frames, cache, as_released=self.as_released)
        trained = max(int(settings.train_share * len(videos)), 1)
        held = range(len(videos))[trained : trained + math.ceil(settings.validation_share * len(videos))]
        starts = videos.starts(settings.frames)
        self.examples = Windows(videos, model.config, settings.frames, chosen=list(product(range(trained), starts)))
        clips = list(product(held, starts))
        clips = clips[:: math.ceil(len(clips) / (settings.validation_clips or math.inf)) or 1]
        self._held_out, self.validates = replace(self.examples, chosen=clips), bool(clips)

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        return {} if kind_of(data) == "movi" else {"train_share": 0.9, "validation_share": 0.1, "validation_clips": 256}

    def validates_at(self, step: int) -> bool:
        return step > self.settings.dvae_steps and super().validates_at(step)

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        first_stage = self.settings.dvae_steps
        parts = ("mse", "cross_entropy") if not first_stage else ("mse",) if step < first_stage else ("cross_entropy",)
        losses = self.model.losses(
            batch["video"], temperature(step, self.settings.cooling_steps), batch["counted"], parts
        )
        return torch.stack(list(losses.values())).sum(), losses

    def optimizer(self) -> torch.optim.Optimizer:
        named = list(self.model.named_parameters())
        owners = [name.partition(".")[0] if name.startswith(("dvae.", "decoder.")) else "" for name, _ in named]
        groups = [
            [p for (_, p), owner in zip(named, owners, strict=True) if owner == part]
            for part in ("", "dvae", "decoder")
        ]
        return torch.optim.Adam([{"params": group} for group in groups], fused=True)

    def rates(self, step: int, scores: Sequence[float]) -> list[float]:
        settings, step = self.settings, max(step - self.settings.dvae_steps, 0)
        share = min(1, (step + 1) / settings.warmup_steps) * 0.5 ** (step / settings.half_life)
        return [settings.learning_rate * share, settings.dvae_rate, settings.decoder_rate * share]

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)

    def validate(self, device: torch.device, step: int) -> float:
        """Minus the loss. The ranks take the batches in turn."""
        shared = distributed.is_available() and distributed.is_initialized()
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
        order, total = Order(self._held_out, 0, 1), torch.zeros((), device=device)
        indices, batch_size = range(len(self._held_out)), self.settings.batch_size
        for start in indices[::batch_size][rank::ranks]:
            reseed(start, device)  # so that a batch's noise does not depend on the rank that takes it
            clips = [order.batch(index) for index in indices[start : start + batch_size]]
            video, counted = (torch.cat([clip[name] for clip in clips]).to(device) for name in ("video", "counted"))
            losses = self.model.losses(video, temperature(step, self.settings.cooling_steps), counted)
            total += len(clips) * (losses["mse"] + losses["cross_entropy"])
        if shared:
            distributed.all_reduce(total)
        return -total.item() / len(self._held_out)
