"""Training Aloe."""

from pathlib import Path

from torch import Tensor

from statm_models.families.aloe.config import AloeConfig, AloeSettings
from statm_models.families.aloe.model import Aloe, Sequences
from statm_models.families.aloe.questions import Questions
from statm_models.storage.digests import weights_digest
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import Task, TaskContext
from statm_models.util.files import existing


class AloeTask(Task[Aloe, AloeConfig, AloeSettings]):
    """Answer CLEVRER's questions from stored slots."""

    set_by_data = ("slot_count", "slot_dim", "extractor")

    def __init__(self, model: Aloe, settings: AloeSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        questions = Questions(context.path, settings.slots, "train", model.config, context.load_model)
        self.examples = questions
        for question in questions.items:
            if question.labels is None:
                raise ValueError(
                    f"{context.data}: question {question.number} of scene {question.scene} has no answer to train on"
                )

    @classmethod
    def defaults_for(cls, config: AloeConfig, settings: AloeSettings, context: TaskContext) -> dict[str, object]:
        existing(context.path)
        if settings.slots is None:
            return {}
        _, count, dim = SlotStore(settings.slots).header.shape
        extractor = context.load_model(Path(settings.slots))
        return {"slot_count": count, "slot_dim": dim, "extractor": weights_digest(extractor)}

    def loss(self, batch: tuple[Sequences, Tensor], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(*batch)
        return losses["descriptive"] + losses["choices"], losses

    def default_metric(self, data: str) -> str:
        return "average"

    def validation_options(self, own_data: bool) -> dict[str, object]:
        return {"slots": self.settings.slots}
