"""What a model family gives the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate


class Examples(ABC):
    """A training set. Loader workers get a copy, so it holds no model."""

    description: str
    # A run is resumed only if these two are the same: which examples there are, and a digest of what they hold.
    fingerprint: str
    content: str = ""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, rng: np.random.Generator) -> Any:
        """All its randomness comes from `rng`."""

    def at_step(self, step: int) -> "Examples":
        """The examples as they are at that step of a run, for a curriculum. Their number stays the same."""
        return self

    def collate(self, examples: list) -> Any:
        return default_collate(examples)


class Task(ABC):
    """Built as `Task(model, settings, data, cache, device)`, with a `cache` folder for what can be made again."""

    examples: Examples
    # Of the norm that gradients are clipped by.
    norm_order = 2.0
    # Whether `validate` is called, after each pass over the examples. The best model is then the run's result.
    validates = False
    # The config's fields that `defaults_for` reads off the data. For these it overrules the starting weights' config.
    set_by_data: tuple[str, ...] = ()
    # Whether the first release started the run. It then goes on with the examples that that release chose.
    as_released = False

    def __init__(self, model: Any, settings: Any, data: str, cache: Path, device: torch.device) -> None:
        self.model, self.settings = model, settings

    @classmethod
    def build(cls, model: Any, settings: Any, data: str, cache: Path, device: torch.device, as_released: bool) -> Self:
        """As the constructor, which can already read `self.as_released`."""
        task = cls.__new__(cls)
        task.as_released = as_released
        cls.__init__(task, model, settings, data, cache, device)
        return task

    @classmethod
    def defaults_for(cls, config: Any, settings: Any, data: str) -> dict[str, Any]:
        """The settings that this data changes in a preset. It raises for data that cannot be used at all."""
        return {}

    @classmethod
    def unused(cls, config: Any, settings: Any, data: str, from_weights: bool) -> dict[str, str]:
        """The settings that have no effect in this run, for reasons that neither dataclass can see alone."""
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
        """Set the start values that depend on the data. A run that resumes or starts from weights skips this."""

    @abstractmethod
    def loss(self, batch: Any, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """What is minimised, and parts of it to plot. Each is a mean over the examples, so a batch can be split."""

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], fused=True)

    def rates(self, step: int, scores: Sequence[float]) -> Sequence[float]:
        """The learning rate of each parameter group. `scores` are those of the validations so far."""
        return [self.settings.learning_rate * self.settings.rate_share(step, self.steps)]

    def pictures(self, batch: Any) -> dict[str, Tensor]:
        """For TensorBoard: each [3, height, width] in [0, 1]."""
        return {}

    def validate(self, device: torch.device, step: int) -> float:
        """A score on held-out examples; higher is better. Every rank is asked, and rank 0's score counts."""
        raise NotImplementedError
