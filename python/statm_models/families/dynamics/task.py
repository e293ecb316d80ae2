"""Training a dynamics model."""

from pathlib import Path

from torch import Tensor

from statm_models.data.collisions import SLOT_DIM
from statm_models.data.sources import COLLISIONS, kind_of
from statm_models.data.user_dataset import UserDataset
from statm_models.families.dynamics.clips import DatasetClips, DiscClips, StoredClips, slots_of
from statm_models.families.dynamics.config import DynamicsConfig, DynamicsSettings
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.model import Extractor
from statm_models.storage.config import config_of
from statm_models.storage.digests import weights_digest
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import Task, TaskContext
from statm_models.util.pictures import filmstrip

_DECODER_FIELDS = ("size", "decoder_dim", "decoder_strides")


class DynamicsTask(Task[Dynamics, DynamicsConfig, DynamicsSettings]):
    """Predict stored slots some steps ahead and, through the extractor's frozen decoder, their frames."""

    set_by_data = ("slot_dim", "extractor", *_DECODER_FIELDS)

    def __init__(self, model: Dynamics, settings: DynamicsSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        if isinstance(context.data, UserDataset):
            self.examples = DatasetClips(context.data, model.config.capacity + settings.horizon, model.config.slot_dim)
        elif context.data == COLLISIONS:
            self.examples = DiscClips(model, "train", settings.horizon)
        else:
            self.examples = StoredClips(
                model,
                context.path,
                settings.slots,
                "train",
                settings.horizon,
                wanted={"video"} if model.decoder is not None and settings.image_weight else set(),
                load_model=context.load_model,
                cache=context.cache,
                resumes_v0_1=context.resumes_v0_1,
            )
        if not context.resumes_v0_1:
            self._fit_to_slots()

    def _fit_to_slots(self) -> None:
        """The slots decide their width and their decoder, though the decoder may be left out."""
        config = self.model.config
        decided = self.defaults_for(config, self.settings, self.context)
        names = ("slot_dim",) if config.size is None else ("slot_dim", *_DECODER_FIELDS)
        for name in names:
            if getattr(config, name) != decided[name]:
                raise ValueError(f"{name} must be {decided[name]} for these slots, got {getattr(config, name)}")
        # Also over starting weights, whose decoder may be that of another extractor.
        if self.model.decoder is not None and self.settings.slots is not None:
            extractor = self.context.load_model(Path(self.settings.slots))
            self.model.decoder.load_state_dict(extractor.get_submodule("decoder").state_dict())

    @classmethod
    def defaults_for(
        cls, config: DynamicsConfig, settings: DynamicsSettings, context: TaskContext
    ) -> dict[str, object]:
        if isinstance(context.data, UserDataset):
            return {"slot_dim": slots_of(context.data.first).shape[2], "size": None, "stride": 1}
        if context.data == COLLISIONS:
            return {"slot_dim": SLOT_DIM, "size": None, "stride": 1}
        kind_of(context.data)  # refuses what is no video data
        if settings.slots is None:
            return {}
        extractor = context.load_model(SlotStore(settings.slots).folder)
        fields = vars(config_of(extractor))
        defaults = {"slot_dim": fields["dim"], "size": None, "extractor": weights_digest(extractor)}
        if isinstance(extractor, Extractor):
            defaults |= {name: fields[name] for name in _DECODER_FIELDS}
        return defaults

    @classmethod
    def unused(
        cls, config: DynamicsConfig, settings: DynamicsSettings, data: str | UserDataset, from_weights: bool
    ) -> dict[str, str]:
        reasons = {"image_weight": "the model has no decoder"} if config.size is None else {}
        if data == COLLISIONS or isinstance(data, UserDataset):
            reasons |= dict.fromkeys(("slots", "stride"), f"{data} has its own slots, one for each step")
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

    def default_metric(self, data: str) -> str:
        return "slot_mse"

    def validation_options(self, own_data: bool) -> dict[str, object]:
        return {"slots": self.settings.slots, "horizon": self.settings.horizon}
