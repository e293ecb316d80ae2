"""Training SAVi."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from statm_models.data.sources import kind_of, training_videos
from statm_models.data.user_dataset import DatasetVideos, UserDataset
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.initial_slots import absent_slots
from statm_models.families.savi.model import SAVi
from statm_models.families.savi.pixel_decoder import PixelDecoder
from statm_models.families.savi.sampled_loss import OPENING, POINTS, sampled_loss
from statm_models.families.savi.settings import SAViSettings
from statm_models.tracking.evaluate import segmentation_metric
from statm_models.tracking.inputs import conditioning
from statm_models.tracking.windows import Windows, pictures_of
from statm_models.training.settings import warm_cosine
from statm_models.training.soap import Soap, soap_schedule
from statm_models.training.task import Task, TaskContext

_EARLY_SHARE = 0.6
_REAL_VIDEO = ("own", "annotated")
# Augmented clips are cropped from frames that are this much larger than the model's, so that they stay sharp.
_OVERSAMPLING = 1.5


class _Stage(NamedTuple):
    """Until so many steps are done, windows have so many frames."""

    steps: float
    frames: int


@dataclass
class _Clips(Windows):
    """Windows that may grow as the run goes on, with the draws that choose the sampled loss's pixels."""

    stages: Sequence[_Stage] = ()
    draws_pixels: bool = False

    def at_step(self, step: int) -> Self:
        for stage in self.stages:
            if step < stage.steps:
                return replace(self, frames=stage.frames)
        return self

    def example(self, index: int, rng: np.random.Generator) -> dict[str, Tensor]:
        example = super().example(index, rng)
        if self.draws_pixels:
            # They come with the example, so that they do not depend on its batch.
            example["draws"] = torch.from_numpy(rng.random((self.frames, POINTS, 3), np.float32))
        return example


class SAViTask(Task[SAVi, SAViConfig, SAViSettings]):
    """The paper's recipe; for the pixel decoder, the sampled loss and SOAP."""

    set_by_data = ("targets",)

    def __init__(self, model: SAVi, settings: SAViSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        config = model.config
        self._sampled = config.decoder == "pixel"
        size = round(_OVERSAMPLING * config.size) if settings.augment else config.size
        videos = training_videos(context.data, size, settings.frames, context.cache, resumes_v0_1=context.resumes_v0_1)
        clips = _Clips(
            videos,
            config,
            settings.frames,
            config.targets,
            settings.crop,
            augment=settings.augment,
            draws_pixels=self._sampled,
        )
        self.examples = clips
        if settings.early_frames is not None:
            opening = [_Stage(OPENING * self.steps, frames=1)] if self._sampled else []
            early = _Stage(_EARLY_SHARE * self.steps, frames=min(settings.early_frames, settings.frames))
            clips.stages = [*opening, early]

    @classmethod
    def defaults_for(cls, config: SAViConfig, settings: SAViSettings, context: TaskContext) -> dict[str, object]:
        if isinstance(context.data, UserDataset):
            provided = DatasetVideos(context.data).provides
            targets = tuple(name for name in config.targets if name in provided or name == "rgb") or ("rgb",)
            unconditioned = {"first_slots": "learned"} if config.conditioned and "boxes" not in provided else {}
            return {"targets": targets, **unconditioned}
        kind = kind_of(context.data)
        if kind in ("shapes", "movi"):
            return {"targets": ("flow",)} if kind == "shapes" and "depth" in config.targets else {}
        defaults: dict[str, object] = {"targets": ("rgb",)}
        conditioned = kind == "annotated" and config.conditioned  # its masks give the first boxes
        if kind != "annotated":
            defaults["first_slots"] = "learned"
        if kind in _REAL_VIDEO and config.decoder == "pixel":
            defaults |= {"emphasize_hue": True, "frames": 4, "augment": True}
            if not conditioned:
                defaults["slots"] = 10
            if not conditioned and config.first_slots not in ("noise", "gaussian"):
                defaults["anchor"] = 0.5
        return defaults

    @classmethod
    def unused(
        cls, config: SAViConfig, settings: SAViSettings, data: str | UserDataset, from_weights: bool
    ) -> dict[str, str]:
        unused = {} if kind_of(data) in _REAL_VIDEO else {"augment": "it is for your own videos; data sets have crop"}
        if settings.early_frames is not None and settings.early_frames >= settings.frames:
            unused["early_frames"] = f"clips have only frames={settings.frames}"
        return unused

    def to_device(self, batch: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """On the host stay "boxes", which the model checks, and "absent" [B, N], by which the decoder skips slots."""
        config = self.model.config
        if config.conditioned:
            absent = absent_slots(batch["masks" if config.first_slots == "masks" else "boxes"])
        else:
            absent = torch.zeros(len(batch["video"]), config.slots, dtype=torch.bool)
        placed = {name: x if name == "boxes" else x.to(device, non_blocking=True) for name, x in batch.items()}
        return placed | {"absent": absent}

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        model = self.model
        progress = step / self.steps
        frames = slice(1 if self._sampled and progress < OPENING else None)
        tracks = model.track(batch["video"][:, frames], **conditioning(batch, model.config), check_range=False)
        targets = {name: batch[name][:, frames] for name in model.targets}
        if not self._sampled:
            return model.loss(tracks, targets, batch["counted"], absent=batch["absent"])
        target = model.packed_targets(targets)
        draws = batch["draws"][:, frames]
        boxes = batch["boxes"].to(target.device, non_blocking=True) if "boxes" in batch else None
        loss = sampled_loss(cast(PixelDecoder, model.decoder), tracks.slots, target, boxes, draws, progress)
        return (loss * batch["counted"][:, frames]).mean(), {}

    def optimizer(self) -> torch.optim.Optimizer:
        return Soap(self.model.parameters(), lr=0) if self._sampled else super().optimizer()

    def learning_rates(self, step: int, scores: Sequence[float]) -> list[float]:
        warmup = min(5000, self.steps // 20) if self.settings.warmup_steps is None else self.settings.warmup_steps
        schedule = soap_schedule if self._sampled else warm_cosine
        return [self.settings.learning_rate * schedule(step, warmup, self.steps)]

    def default_metric(self, data: str) -> str:
        return segmentation_metric(data)

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return pictures_of(self.model, batch)
