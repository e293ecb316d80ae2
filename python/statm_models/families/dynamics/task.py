"""Training a dynamics model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from statm_models.commands.load import load
from statm_models.data.collisions import SLOT_DIM
from statm_models.data.sources import COLLISIONS, kind_of
from statm_models.families.dynamics.clips import DiscClips, StoredClips
from statm_models.families.dynamics.config import DynamicsConfig, DynamicsSettings
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.model import Extractor
from statm_models.storage.digests import weights_digest
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import Task
from statm_models.util.pictures import filmstrip

_OF_DECODER = ("size", "decoder_dim", "decoder_strides")


class DynamicsTask(Task):
    set_by_data = ("slot_dim", "extractor", *_OF_DECODER)

    def __init__(
        self, model: Dynamics, settings: DynamicsSettings, data: str, cache: Path, device: torch.device
    ) -> None:
        super().__init__(model, settings, data, cache, device)
        wanted = {"video"} if model.decoder is not None and settings.image_weight else set()
        if data == COLLISIONS:
            self.examples = DiscClips(model, "train", settings.horizon)
        else:
            self.examples = StoredClips(
                model, data, settings.slots, "train", settings.horizon, wanted, cache, self.as_released
            )
        if not self.as_released:
            self._fit_to_slots(data)

    def _fit_to_slots(self, data: str) -> None:
        """The slots decide their width and their decoder, though the decoder may be left out."""
        config = self.model.config
        decided = self.defaults_for(config, self.settings, data)
        for name in ("slot_dim",) if config.size is None else ("slot_dim", *_OF_DECODER):
            if getattr(config, name) != decided[name]:
                raise ValueError(f"{name} must be {decided[name]} for these slots, got {getattr(config, name)}")
        # Also over starting weights, whose decoder may be that of another extractor.
        if self.model.decoder is not None:
            self.model.decoder.load_state_dict(load(self.settings.slots).decoder.state_dict())

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        if data == COLLISIONS:
            return {"slot_dim": SLOT_DIM, "size": None, "stride": 1}
        kind_of(data)
        if settings.slots is None:
            return {}
        extractor = load(SlotStore(settings.slots).folder)
        found = {"slot_dim": extractor.config.dim, "size": None, "extractor": weights_digest(extractor)}
        shared = _OF_DECODER if isinstance(extractor, Extractor) else ()
        return found | {name: getattr(extractor.config, name) for name in shared}

    @classmethod
    def unused(
        cls, config: DynamicsConfig, settings: DynamicsSettings, data: str, from_weights: bool
    ) -> dict[str, str]:
        reasons = {"image_weight": "the model has no decoder"} if config.size is None else {}
        if data == COLLISIONS:
            reasons |= dict.fromkeys(("slots", "stride"), f"{COLLISIONS} has its own slots, one for each step")
        return reasons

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
