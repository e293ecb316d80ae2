"""Training SAVi."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from statm_models.data.clip import Videos, random_crop
from statm_models.data.own_videos import OwnVideos, find_videos
from statm_models.data.sources import SHAPES, annotated_videos, is_annotated
from statm_models.pictures import filmstrip
from statm_models.savi.config import SAViConfig
from statm_models.savi.inputs import expect_provided, hint_fields, hints, model_inputs
from statm_models.savi.model import SAVi
from statm_models.savi.sampled_loss import OPENING, POINTS, sampled_loss
from statm_models.savi.settings import SAViSettings
from statm_models.training.settings import warm_cosine
from statm_models.training.soap import Soap, soap_schedule
from statm_models.training.task import Examples, Task


@dataclass
class Windows(Examples):
    videos: Videos
    config: SAViConfig
    settings: SAViSettings

    def __post_init__(self) -> None:
        self.description, self.fingerprint = self.videos.description, self.videos.fingerprint
        self._wanted = hint_fields(self.config) | set(self.config.targets) - {"rgb"}
        expect_provided(self.videos, self._wanted)

    def __len__(self) -> int:
        return len(self.videos)

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        clip = self.videos.read(index, self.settings.frames, self._wanted, rng)
        if self.settings.crop:
            clip = clip.cropped(random_crop(clip.video.shape[2], clip.video.shape[3], rng))
        clip = clip.resized(self.config.size)
        example = model_inputs(clip, self.config) | {name: clip.target(name) for name in self.config.targets}
        if self.config.decoder == "pixel":
            example["draws"] = torch.from_numpy(rng.random((self.settings.frames, POINTS, 3), np.float32))
        return example


class SAViTask(Task):
    """The paper's recipe; for the pixel decoder, the sampled loss and SOAP."""

    def __init__(self, model: SAVi, settings: SAViSettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        self._sampled, size = model.config.decoder == "pixel", model.config.size
        if is_annotated(data):
            videos = annotated_videos(data, "train", size)
        else:
            videos = OwnVideos(Path(data), size, settings.frames, cache)
        self.examples = Windows(videos, model.config, settings)

    @classmethod
    def defaults_for(cls, config: SAViConfig, data: str) -> dict[str, Any]:
        if is_annotated(data):
            return {"targets": ("flow",)} if data == SHAPES and "depth" in config.targets else {}
        find_videos(Path(data))
        return {"targets": ("rgb",), "first_slots": "learned"}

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
        """Rows: the video, its masks, and each target above what was decoded for it."""
        batch = {name: x[:1] for name, x in batch.items()}
        out = self.model(batch["video"], **hints(batch, self.model.config))
        rows = [batch["video"][0], out.masks[0].max(dim=1).indices]
        for name, decoded in out.targets.items():
            rows += [x[0] / batch[name].max().clamp(min=1) for x in (batch[name], decoded)]
        return {"masks": filmstrip(*rows)}


TASK = SAViTask
