"""What a model family gives the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from statm_models.training.settings import warm_cosine


class Examples(ABC):
    """A training set. Loader workers get a copy, so it holds no model."""

    description: str
    fingerprint: str  # a run is resumed only on the same

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, rng: np.random.Generator) -> Any:
        """All its randomness comes from `rng`."""

    def collate(self, examples: list) -> Any:
        return default_collate(examples)


class Task(ABC):
    """Built as `Task(model, settings, data, cache, device)`, with a `cache` folder for what can be made again."""

    examples: Examples
    # Of the norm that gradients are clipped by.
    norm_order = 2.0
    # Whether `validate` is called, after each pass over the examples. The best model is then the run's result.
    validates = False

    def __init__(self, model: Any, settings: Any, data: str, cache: Path, device: torch.device) -> None:
        self.model, self.settings = model, settings

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        """The settings that this data changes in a preset. It raises for data that cannot be used at all."""
        return {}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.settings.batch_size)

    @property
    def steps(self) -> int:
        return self.settings.steps or self.settings.epochs * self.steps_per_epoch

    def validates_at(self, step: int) -> bool:
        return self.validates and (step == self.steps or step % self.steps_per_epoch == 0)

    def initialize(self) -> None:  # noqa: B027
        """Set the start values that depend on the data. A resumed run skips this."""

    @abstractmethod
    def loss(self, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """What is minimised, and parts of it to plot. Each is a mean over the examples, so a batch can be split."""

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], fused=True)

    def rates(self, step: int, scores: Sequence[float]) -> Sequence[float]:
        """The learning rate of each parameter group. `scores` are those of the validations so far."""
        return [
            self.settings.learning_rate
            * warm_cosine(step, int(self.settings.warmup_share * self.steps), self.steps, 0.01)
        ]

    def pictures(self, batch: Any) -> dict[str, Tensor]:
        """For TensorBoard: each [3, height, width] in [0, 1]."""
        return {}

    def validate(self, device: torch.device, step: int) -> float:
        """A score on held-out examples; higher is better."""
        raise NotImplementedError
