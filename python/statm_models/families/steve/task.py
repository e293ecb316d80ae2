"""Training STEVE."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, distributed

from statm_models.data.sources import kind_of, training_videos
from statm_models.families.steve.config import STEVEConfig, STEVESettings
from statm_models.families.steve.model import STEVE
from statm_models.tracking.evaluate import segmentation_metric
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.order import Order
from statm_models.training.task import Task, TaskContext
from statm_models.util.devices import reseed


def temperature(step: int, cooling_steps: int) -> float:
    """The Gumbel softmax's, which falls from 1 to 0.1 along half a cosine."""
    return 0.55 + 0.45 * math.cos(math.pi * min(1, step / cooling_steps))


class STEVETask(Task[STEVE, STEVEConfig, STEVESettings]):
    """STEVE's recipe: a learning rate for each of its three parts, and held-out videos that choose the best model."""

    norm_order = math.inf

    def __init__(self, model: STEVE, settings: STEVESettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        videos = training_videos(
            context.data, model.config.size, settings.frames, context.cache, resumes_v0_1=context.resumes_v0_1
        )
        trained = max(int(settings.train_share * len(videos)), 1)
        held = range(len(videos))[trained : trained + math.ceil(settings.validation_share * len(videos))]
        starts = videos.starts(settings.frames)
        self.examples = Windows(videos, model.config, settings.frames, chosen=list(product(range(trained), starts)))
        clips = list(product(held, starts))
        if clips and settings.validation_clips is not None:
            clips = clips[:: math.ceil(len(clips) / settings.validation_clips)]
        self._held_out = replace(self.examples, chosen=clips)
        self.validates = bool(clips)

    @classmethod
    def defaults_for(cls, config: STEVEConfig, settings: STEVESettings, context: TaskContext) -> dict[str, object]:
        if kind_of(context.data) == "movi":
            return {}
        return {"train_share": 0.9, "validation_share": 0.1, "validation_clips": 256}

    def validates_at(self, step: int) -> bool:
        return step > self.settings.dvae_steps and super().validates_at(step)

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        parts = ["mse", "cross_entropy"]
        if self.settings.dvae_steps:
            parts = ["mse"] if step < self.settings.dvae_steps else ["cross_entropy"]
        losses = self.model.losses(
            batch["video"], temperature(step, self.settings.cooling_steps), batch["counted"], parts, check_range=False
        )
        return torch.stack(list(losses.values())).sum(), losses

    def optimizer(self) -> torch.optim.Optimizer:
        groups: dict[str, list[Tensor]] = {"slot encoder": [], "dvae": [], "decoder": []}
        for name, parameter in self.model.named_parameters():
            part = name.partition(".")[0]
            groups[part if part in groups else "slot encoder"].append(parameter)
        return torch.optim.Adam([{"params": group} for group in groups.values()], fused=True)

    def learning_rates(self, step: int, scores: Sequence[float]) -> list[float]:
        settings = self.settings
        step = max(step - settings.dvae_steps, 0)
        factor = min(1, (step + 1) / settings.warmup_steps) * 0.5 ** (step / settings.half_life)
        return [settings.learning_rate * factor, settings.dvae_rate, settings.decoder_rate * factor]

    def default_metric(self, data: str) -> str:
        return segmentation_metric(data)

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)

    def validate(self, device: torch.device, step: int) -> float:
        """Minus the loss. The ranks take the batches in turn."""
        is_distributed = distributed.is_available() and distributed.is_initialized()
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if is_distributed else (0, 1)
        order = Order(self._held_out, seed=0, batch_size=1)
        total = torch.zeros((), device=device)
        indices = range(len(self._held_out))
        batch_size = self.settings.batch_size
        for start in indices[::batch_size][rank::ranks]:
            reseed(start, device)  # so that a batch's noise does not depend on the rank that takes it
            clips = [order.batch(index) for index in indices[start : start + batch_size]]
            video = torch.cat([clip["video"] for clip in clips]).to(device)
            counted = torch.cat([clip["counted"] for clip in clips]).to(device)
            losses = self.model.losses(
                video, temperature(step, self.settings.cooling_steps), counted, check_range=False
            )
            total += len(clips) * (losses["mse"] + losses["cross_entropy"])
        if is_distributed:
            distributed.all_reduce(total)
        return -total.item() / len(self._held_out)
