"""Training STKET."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from statm_models.data.action_genome import is_action_genome
from statm_models.families.stket.config import STKETConfig, STKETSettings
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.evaluate import recall_over
from statm_models.families.stket.glove import read_glove, start_from_glove
from statm_models.families.stket.knowledge import count_knowledge
from statm_models.families.stket.model import STKET
from statm_models.families.stket.scene import read_scene
from statm_models.families.stket.scene_checks import check_each, count_true_triplets, training_example
from statm_models.families.stket.scenes import open_split
from statm_models.training.task import Examples, Task, TaskContext
from statm_models.util.files import existing

_METRIC = "with/R@20"
_MIN_IMPROVEMENT = 1e-3
_MIN_LEARNING_RATE = 1e-7


@dataclass
class SceneFiles(Examples[tuple[Detections, Tensor]]):
    """An example is one video's detections, with the true predicates of its pairs."""

    files: list[Path]
    config: STKETConfig
    description: str
    fingerprint: str
    content: str = ""

    def __len__(self) -> int:
        return len(self.files)

    def example(self, index: int, rng: np.random.Generator) -> tuple[Detections, Tensor]:
        return training_example(self.files[index], self.config)

    def collate(self, examples: list[tuple[Detections, Tensor]]) -> tuple[list[Detections], list[Tensor]]:
        return [video for video, _ in examples], [targets for _, targets in examples]


class STKETTask(Task[STKET, STKETConfig, STKETSettings]):
    """Predict each pair's predicates. Held-out videos drive the learning rate and choose the best model."""

    examples: SceneFiles

    def __init__(self, model: STKET, settings: STKETSettings, context: TaskContext) -> None:
        super().__init__(model, settings, context)
        config = model.config
        self._glove = read_glove(existing(settings.glove), config) if settings.glove else None
        split = open_split(context.path, "train", config, settings.detector, context.cache, context.device)
        # The same videos for every seed, so that runs share a cache and can be compared.
        order = np.random.default_rng(0).permutation(len(split.names)).tolist()
        held = min(math.ceil(settings.held_out * len(order)), len(order) - 1)
        description = f"{split.description}, {held:,} held out"
        files = split.files(sorted(order[held:]), training=True)
        self.examples = SceneFiles(files, config, description, split.fingerprint, split.content())
        self._labels_and_targets = check_each(files, self._rows_of)
        self._held_out = split.files(sorted(order[:held]), training=False)
        self.validates = held > 0
        triplets = check_each(self._held_out, lambda file: count_true_triplets(file, config, all_pairs=False))
        if self.validates and not any(triplets):
            raise ValueError(
                f"the {held:,} held-out videos have no true triplets to score; raise held_out, or set it to 0"
            )

    @classmethod
    def defaults_for(cls, config: STKETConfig, settings: STKETSettings, context: TaskContext) -> dict[str, object]:
        existing(context.path)
        return {}

    @classmethod
    def unused(cls, config: STKETConfig, settings: STKETSettings, data: str, from_weights: bool) -> dict[str, str]:
        reasons = {} if is_action_genome(Path(data)) else {"detector": "the data holds detections and no frames"}
        if from_weights:
            reasons["glove"] = "the starting weights hold the class embeddings"
        return reasons

    def initialize(self) -> None:
        if self._glove is not None:
            start_from_glove(self.model, self._glove)
        self.model.set_knowledge(*count_knowledge(self._labels_and_targets, self.model.config))

    def _rows_of(self, file: Path) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's object class, and its targets."""
        video, targets = training_example(file, self.model.config)
        return video.labels[video.pairs[:, 1]].numpy(), targets.numpy()

    def to_device(
        self, batch: tuple[list[Detections], list[Tensor]], device: torch.device
    ) -> tuple[list[Detections], list[Tensor]]:
        """It stays on the host, where the model checks and groups the pairs. The model moves the features itself."""
        return batch

    def loss(self, batch: tuple[list[Detections], list[Tensor]], step: int) -> tuple[Tensor, dict[str, Tensor]]:
        losses = self.model.losses(*batch)
        return torch.stack(list(losses.values())).sum(), losses

    def optimizer(self) -> torch.optim.Optimizer:
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        return torch.optim.AdamW(parameters, weight_decay=self.settings.weight_decay, fused=True)

    def learning_rates(self, step: int, scores: Sequence[float]) -> list[float]:
        """Halved after each epoch that brings no improvement."""
        learning_rate = self.settings.learning_rate
        best = -math.inf
        for score in scores:
            if score > best + _MIN_IMPROVEMENT:
                best = score
            elif learning_rate > _MIN_LEARNING_RATE:
                learning_rate = max(learning_rate / 2, _MIN_LEARNING_RATE)
        return [learning_rate]

    def default_metric(self, data: str) -> str:
        return _METRIC

    def validation_options(self, own_data: bool) -> dict[str, object]:
        if not own_data:
            raise ValueError("Action Genome has no validation split; use held_out, or name other validation_data")
        return {"detector": self.settings.detector}

    def validate(self, device: torch.device, step: int) -> float:
        files = self._held_out
        recall = recall_over(
            self.model, lambda index: read_scene(files[index], self.model.config), list(map(str, files))
        )
        return recall.summary()[_METRIC]
