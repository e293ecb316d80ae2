"""Training a CLEVRER extractor."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from statm_models.data.sources import kind_of, training_videos
from statm_models.families.extractor.config import ExtractorConfig, ExtractorSettings
from statm_models.families.extractor.model import Extractor
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.task import Task


class ExtractorTask(Task):
    def __init__(
        self, model: Extractor, settings: ExtractorSettings, data: str, cache: Path, device: torch.device
    ) -> None:
        super().__init__(model, settings, data, cache, device)
        videos = training_videos(data, model.config.size, settings.frames, cache, as_released=self.as_released)
        self.examples = Windows(videos, model.config, settings.frames)

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        kind_of(data)
        return {}

    @classmethod
    def unused(
        cls, config: ExtractorConfig, settings: ExtractorSettings, data: str, from_weights: bool
    ) -> dict[str, str]:
        return {} if settings.kl_weight else {"prior_variance": "kl_weight is 0"}

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(batch["video"], batch["counted"])
        return losses["image"] + self.settings.kl_weight * losses["kl"], losses

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)
