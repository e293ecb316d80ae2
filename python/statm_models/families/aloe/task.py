"""Training Aloe."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from statm_models.commands.load import load
from statm_models.families.aloe.config import AloeSettings
from statm_models.families.aloe.model import Aloe
from statm_models.families.aloe.questions import Questions
from statm_models.storage.digests import weights_digest
from statm_models.storage.slot_store import SlotStore
from statm_models.training.task import Task
from statm_models.util.files import existing


class AloeTask(Task):
    set_by_data = ("slot_count", "slot_dim", "extractor")

    def __init__(self, model: Aloe, settings: AloeSettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        self.examples = questions = Questions(data, settings.slots, "train", model.config)
        for question in (question for question in questions.items if question.labels is None):
            raise ValueError(f"{data}: question {question.number} of scene {question.scene} has no answer to train on")

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        existing(data)
        if settings.slots is None:
            return {}
        _, count, dim = SlotStore(settings.slots).header.shape
        return {"slot_count": count, "slot_dim": dim, "extractor": weights_digest(load(settings.slots))}

    def loss(self, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(*batch)
        return losses["descriptive"] + losses["choices"], losses
