"""Training SAVi."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from statm_models.data.sources import kind_of, training_videos
from statm_models.families.savi.model import SAVi
from statm_models.families.savi.sampled_loss import OPENING, POINTS, sampled_loss
from statm_models.families.savi.settings import SAViSettings
from statm_models.tracking.inputs import hints
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.settings import warm_cosine
from statm_models.training.soap import Soap, soap_schedule
from statm_models.training.task import Task

_EARLY_SHARE = 0.6
# Augmented clips are cropped from frames that are this much larger than the model's, so that they stay sharp.
_OVERSAMPLING = 1.5


@dataclass
class _Clips(Windows):
    """Windows that may grow as the run goes on, with the draws that choose the sampled loss's pixels."""

    # (steps, frames): until so many steps are done, windows have that length.
    stages: Sequence[tuple[float, int]] = ()

    def at_step(self, step: int) -> Self:
        return next((replace(self, frames=frames) for steps, frames in self.stages if step < steps), self)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        example = super().example(index, rng)
        if self.config.decoder == "pixel":
            # They come with the example, so that they do not depend on its batch.
            example["draws"] = torch.from_numpy(rng.random((self.frames, POINTS, 3), np.float32))
        return example


class SAViTask(Task):
    """The paper's recipe; for the pixel decoder, the sampled loss and SOAP."""

    set_by_data = ("targets",)

    def __init__(self, model: SAVi, settings: SAViSettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        config = model.config
        self._sampled = config.decoder == "pixel"
        size = round(_OVERSAMPLING * config.size) if settings.augment else config.size
        videos = training_videos(data, size, settings.frames, cache, as_released=self.as_released)
        clips = _Clips(videos, config, settings.frames, config.targets, settings.crop, augment=settings.augment)
        self.examples = clips
        if settings.early_frames is not None:
            opening = [(OPENING * self.steps, 1)] if self._sampled else []
            clips.stages = [*opening, (_EARLY_SHARE * self.steps, min(settings.early_frames, settings.frames))]

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        kind = kind_of(data)
        if kind in ("shapes", "movi"):
            return {"targets": ("flow",)} if kind == "shapes" and "depth" in config.targets else {}
        defaults: dict[str, Any] = {"targets": ("rgb",), "first_slots": "learned"}
        if kind == "own" and config.decoder == "pixel":
            defaults |= {"slots": 10, "emphasize_hue": True, "frames": 4, "augment": True}
            if config.first_slots not in ("noise", "gaussian"):
                defaults["anchor"] = 0.5
        return defaults

    @classmethod
    def unused(cls, config: Any, settings: Any, data: str, from_weights: bool) -> dict[str, str]:
        unused = {} if kind_of(data) == "own" else {"augment": "it is for your own videos; data sets have crop"}
        if settings.early_frames is not None and settings.early_frames >= settings.frames:
            unused["early_frames"] = f"clips have only frames={settings.frames}"
        return unused

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        model, progress = self.model, step / self.steps
        frames = slice(1 if self._sampled and progress < OPENING else None)
        tracks = model.track(batch["video"][:, frames], **hints(batch, model.config))
        targets = {name: batch[name][:, frames] for name in model.targets}
        if not self._sampled:
            return model.loss(tracks, targets, batch["counted"])
        target, draws = model.packed_targets(targets), batch["draws"][:, frames]
        loss = sampled_loss(model.decoder, tracks.slots, target, batch.get("boxes"), draws, progress)
        return (loss * batch["counted"][:, frames]).mean(), {}

    def optimizer(self) -> torch.optim.Optimizer:
        return Soap(self.model.parameters(), 0) if self._sampled else super().optimizer()

    def rates(self, step: int, scores: Sequence[float]) -> list[float]:
        warmup = min(5000, self.steps // 20) if self.settings.warmup_steps is None else self.settings.warmup_steps
        return [
            self.settings.learning_rate * (soap_schedule if self._sampled else warm_cosine)(step, warmup, self.steps)
        ]

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)
