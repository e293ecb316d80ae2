"""Training STKET."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from statm_models.files import existing
from statm_models.progress import tracked
from statm_models.stket.config import STKETConfig, STKETSettings
from statm_models.stket.detections import Detections
from statm_models.stket.evaluate import recall_over
from statm_models.stket.glove import start_from_glove
from statm_models.stket.knowledge import count_knowledge
from statm_models.stket.model import STKET
from statm_models.stket.rows import rows_of
from statm_models.stket.scene import read_scene
from statm_models.stket.scenes import open_split, row_labels_and_targets
from statm_models.training.task import Examples, Task

_LEAST_GAIN, _LEAST_RATE = 1e-3, 1e-7


@dataclass
class SceneFiles(Examples):
    files: list[Path]
    config: STKETConfig
    description: str
    fingerprint: str

    def __len__(self) -> int:
        return len(self.files)

    def example(self, index: int, rng: np.random.Generator) -> tuple[Detections, Tensor]:
        scene = read_scene(self.files[index])
        try:
            video, targets = scene.annotated()
            rows_of([video], self.config)  # checked here, where the file's name is known
            attention = targets[:, : self.config.predicates[0]].sum(dim=1)
            if targets.shape[1] != sum(self.config.predicates) or (attention != 1).any():
                raise ValueError(
                    f"targets must have {sum(self.config.predicates)} columns, and one attention predicate"
                )
        except ValueError as error:
            raise ValueError(f"{self.files[index]}: {str(error).removeprefix('video 0: ')}") from None
        return video, targets

    def collate(self, examples: list) -> Any:
        return [list(column) for column in zip(*examples, strict=True)]


class STKETTask(Task):
    examples: SceneFiles

    def __init__(self, model: STKET, settings: STKETSettings, data: str, cache: Path, device: torch.device) -> None:
        super().__init__(model, settings, data, cache, device)
        if settings.glove:
            existing(settings.glove)
        split = open_split(data, "train", model.config, settings.detector, cache, device)
        # The same videos for every seed, so that runs share a cache and can be compared.
        order = np.random.default_rng(0).permutation(len(split.names)).tolist()
        held = min(math.ceil(settings.held_out * len(order)), len(order) - 1)
        description = f"{split.description}, {held:,} held out"
        self.examples = SceneFiles(
            split.files(sorted(order[held:]), True), model.config, description, split.fingerprint
        )
        self._held_out, self.validates = split.files(sorted(order[:held]), False), held > 0

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        existing(data)
        return {}

    def initialize(self) -> None:
        if self.settings.glove:
            start_from_glove(self.model, Path(self.settings.glove))
        indices = tracked(range(len(self.examples)), "Counting knowledge", len(self.examples))
        self.model.set_knowledge(*count_knowledge(map(self._counted, indices), self.model.config))

    def _counted(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        config, file = self.model.config, self.examples.files[index]
        try:
            labels, targets = row_labels_and_targets(file)
            if (
                targets.shape == (len(labels), sum(config.predicates))
                and np.isin(labels, range(config.object_classes)).all()
            ):
                return labels, targets
        except IndexError:
            pass
        expected = f"object_classes={config.object_classes} and predicates={config.predicates}"
        raise ValueError(f"{file}: its pairs, labels or targets do not fit {expected}")

    def loss(self, batch: list, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(*batch)
        return torch.stack(list(losses.values())).sum(), losses

    def optimizer(self) -> torch.optim.Optimizer:
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        return torch.optim.AdamW(parameters, weight_decay=self.settings.weight_decay, fused=True)

    def rates(self, step: int, scores: Sequence[float]) -> list[float]:
        """Halved after each epoch that brings no gain."""
        rate, best = self.settings.learning_rate, -math.inf
        for score in scores:
            rate, best = (rate, score) if score > best + _LEAST_GAIN else (max(rate / 2, min(rate, _LEAST_RATE)), best)
        return [rate]

    def validate(self, device: torch.device, step: int) -> float:
        return recall_over(self.model, map(read_scene, self._held_out), list(map(str, self._held_out))).summary()[
            "with/R@20"
        ]
