"""Training a dynamics model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from statm_models.data.collisions import SLOT_DIM
from statm_models.data.sources import COLLISIONS, kind_of
from statm_models.digests import weights_digest
from statm_models.dynamics.clips import DiscClips, StoredClips
from statm_models.dynamics.config import DynamicsSettings
from statm_models.dynamics.model import Dynamics
from statm_models.extractor.model import Extractor
from statm_models.pictures import filmstrip
from statm_models.tracking.slot_store import SlotStore
from statm_models.training.task import Task
from statm_models.weights.load import load


class DynamicsTask(Task):
    def __init__(
        self, model: Dynamics, settings: DynamicsSettings, data: str, cache: Path, device: torch.device
    ) -> None:
        super().__init__(model, settings, data, cache, device)
        wanted = {"video"} if model.decoder is not None and settings.image_weight else set()
        if data == COLLISIONS:
            self.examples = DiscClips(model, "train", settings.horizon)
        else:
            self.examples = StoredClips(model, data, settings.slots, "train", settings.horizon, wanted, cache)

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        if data == COLLISIONS:
            return {"slot_dim": SLOT_DIM, "size": None, "stride": 1}
        kind_of(data)
        if settings.slots is None:
            return {}
        extractor = load(SlotStore(settings.slots).folder)
        found = {"slot_dim": extractor.config.dim, "size": None, "extractor": weights_digest(extractor)}
        shared = ("size", "decoder_dim", "decoder_strides") if isinstance(extractor, Extractor) else ()
        return found | {name: getattr(extractor.config, name) for name in shared}

    def initialize(self) -> None:
        if self.model.decoder is not None:
            self.model.decoder.load_state_dict(load(self.settings.slots).decoder.state_dict())

    def loss(self, batch: dict[str, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(batch["slots"], batch.get("video"))
        return losses["slots"] + self.settings.image_weight * losses.get("image", 0), losses

    def pictures(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Rows: the true frames, the predicted ones, and their masks."""
        if "video" not in batch:
            return {}
        predicted = self.model.rollout(batch["slots"][:1, : self.model.config.capacity], self.settings.horizon)
        masks, frames = self.model.decode(predicted[0])
        return {"rollout": filmstrip(batch["video"][0], frames, masks.max(dim=1).indices)}
