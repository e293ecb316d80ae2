"""Training SAVi."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from statm_models.data.sources import kind_of, training_videos
from statm_models.savi.model import SAVi
from statm_models.savi.sampled_loss import OPENING, POINTS, sampled_loss
from statm_models.savi.settings import SAViSettings
from statm_models.tracking.inputs import hints
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.settings import warm_cosine
from statm_models.training.soap import Soap, soap_schedule
from statm_models.training.task import Task


class _WindowsWithDraws(Windows):
    """The draws choose the sampled pixels. They come with the example, so that they do not depend on its batch."""

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        return super().example(index, rng) | {
            "draws": torch.from_numpy(rng.random((self.frames, POINTS, 3), np.float32))
        }


class SAViTask(Task):
    """The paper's recipe; for the pixel decoder, the sampled loss and SOAP."""

    def __init__(self, model: SAVi, settings: SAViSettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        config, self._sampled = model.config, model.config.decoder == "pixel"
        videos, kind = (
            training_videos(data, config.size, settings.frames, cache),
            _WindowsWithDraws if self._sampled else Windows,
        )
        self.examples = kind(videos, config, settings.frames, config.targets, settings.crop)

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        if (kind := kind_of(data)) in ("own", "clevrer"):
            return {"targets": ("rgb",), "first_slots": "learned"}
        return {"targets": ("flow",)} if kind == "shapes" and "depth" in config.targets else {}

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        model, progress = self.model, step / self.steps
        frames = slice(1 if self._sampled and progress < OPENING else None)
        tracks = model.track(batch["video"][:, frames], **hints(batch, model.config))
        if not self._sampled:
            return model.loss(tracks, {name: batch[name] for name in model.targets}, batch["counted"])
        target = torch.cat([batch[name][:, frames] for name in model.targets], dim=2)
        loss = sampled_loss(
            model.decoder, tracks.slots, target, batch.get("boxes"), batch["draws"][:, frames], progress
        )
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
