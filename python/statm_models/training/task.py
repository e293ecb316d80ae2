"""What a model family gives the trainer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from statm_models.data.user_dataset import UserDataset
from statm_models.storage.config import Config
from statm_models.training.settings import Settings

ExampleT = TypeVar("ExampleT")
ModelT = TypeVar("ModelT", bound=nn.Module)
ConfigT = TypeVar("ConfigT", bound=Config)
SettingsT = TypeVar("SettingsT", bound=Settings)

# Whatever `Examples.collate` gives. The trainer only hands it to the task.
Batch = Any
# Opens a checkpoint of any family, such as the extractor in a folder of slots.
LoadModel = Callable[[Path], nn.Module]
# From the device and the step to a score on held-out examples; higher is better.
Validate = Callable[[torch.device, int], float]


class Examples(ABC, Generic[ExampleT]):
    """A training set. Loader workers get a copy, so it holds no model."""

    description: str
    # A run is resumed only if these two are the same: which examples there are, and a digest of what they hold.
    fingerprint: str
    content: str = ""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def example(self, index: int, rng: np.random.Generator) -> ExampleT:
        """The example with that index. All its randomness comes from `rng`."""

    def at_step(self, step: int) -> Self:
        """The examples as they are at that step of a run, for a curriculum. Their number stays the same."""
        return self

    def collate(self, examples: list[ExampleT]) -> Batch:
        """Join examples into a batch."""
        return default_collate(examples)


class DatasetItems(Examples[Any]):
    """The items of a user's Dataset, as they are."""

    def __init__(self, dataset: UserDataset) -> None:
        self.items = dataset.items
        self.description = self.fingerprint = str(dataset)
        self.content = dataset.content

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, rng: np.random.Generator) -> Any:
        return self.items[index]


@dataclass(frozen=True)
class TaskContext:
    """What the `train` command tells a task about its run.

    Attributes:
        family: the name by which checkpoints know the model's family.
        data: as the user named it, or their Dataset.
        cache: a folder for what can be made again.
        load_model: for a task that needs another trained model.
        resumes_v0_1: whether version 0.1 started the run. It then goes on with the examples that that version chose.
    """

    family: str
    data: str | UserDataset
    cache: Path
    device: torch.device
    load_model: LoadModel
    resumes_v0_1: bool = False

    @property
    def path(self) -> str:
        """`data`, for a task that reads files."""
        if isinstance(self.data, UserDataset):
            raise ValueError("this preset reads its data from a folder; to train it on a Dataset, pass your own task=")
        return self.data


class Task(ABC, Generic[ModelT, ConfigT, SettingsT]):
    """A family's examples, loss and optimiser.

    A subclass sets `examples` in its constructor. Given a Dataset, they are its items until then.
    """

    examples: Examples
    # The p of the p-norm that gradients are clipped by.
    norm_order = 2.0
    # Whether the run validates: as `validate` does, or as the user asked. The best model is then its result.
    validates = False
    # Those of a run that has no preset.
    default_settings = Settings(max_grad_norm=None)
    # The config's fields that `defaults_for` reads off the data. For these it overrules the starting weights' config.
    set_by_data: tuple[str, ...] = ()

    def __init__(self, model: ModelT, settings: SettingsT, context: TaskContext) -> None:
        self.model = model
        self.settings = settings
        self.context = context
        if isinstance(context.data, UserDataset):
            self.examples = DatasetItems(context.data)

    @classmethod
    def defaults_for(cls, config: ConfigT, settings: SettingsT, context: TaskContext) -> dict[str, object]:
        """The settings that this data changes in a preset. It raises for data that cannot be used at all."""
        return {}

    @classmethod
    def unused(cls, config: ConfigT, settings: SettingsT, data: Any, from_weights: bool) -> dict[str, str]:
        """The settings that have no effect in this run, for reasons that neither dataclass can see alone."""
        return {}

    @property
    def steps_per_epoch(self) -> int:
        """The updates in one pass over the examples."""
        return math.ceil(len(self.examples) / self.settings.batch_size)

    @property
    def steps(self) -> int:
        """The updates in the whole run."""
        return self.settings.steps or self.settings.epochs * self.steps_per_epoch

    def validates_at(self, step: int) -> bool:
        """Whether to validate once `step` updates are done."""
        interval = self.settings.validate_every or self.steps_per_epoch
        return self.validates and (step == self.steps or step % interval == 0)

    def initialize(self) -> None:
        """Set the start values that depend on the data. A run that resumes or starts from weights skips this."""

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        """The batch as `loss` takes it. What the model reads on the host should stay there, to spare it a sync."""
        from lightning.fabric.utilities import move_data_to_device  # slow to import

        return move_data_to_device(batch, device)

    @abstractmethod
    def loss(self, batch: Batch, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """What is minimised, and parts of it to plot. Each is a mean over the examples, so a batch can be split."""

    def optimizer(self) -> torch.optim.Optimizer:
        """A new optimiser. The trainer sets its learning rates before each update."""
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        return torch.optim.Adam(parameters, lr=self.settings.learning_rate, fused=True)

    def learning_rates(self, step: int, scores: Sequence[float]) -> Sequence[float]:
        """The learning rate of each parameter group. `scores` are those of the validations so far."""
        return [self.settings.learning_rate * self.settings.learning_rate_factor(step, self.steps)]

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """Images for TensorBoard, each [3, height, width] in [0, 1]."""
        return {}

    def default_metric(self, data: str) -> str | None:
        """The metric of the family's `evaluate` on `data` that chooses the best model."""
        return None

    def validation_options(self, own_data: bool) -> dict[str, object]:
        """The options with which that scores a validation split. `own_data` is whether the user named other data."""
        return {}

    def validate(self, device: torch.device, step: int) -> float:
        """A score on held-out examples; higher is better. Every rank is asked, and rank 0's score counts."""
        raise NotImplementedError
