"""The record in which a family describes itself to the registry and the commands. It needs only torch."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch import nn

from statm_models.storage.config import Config
from statm_models.storage.place import Place
from statm_models.storage.published_arrays import Array
from statm_models.storage.state_dicts import StateDict
from statm_models.training.settings import Settings

if TYPE_CHECKING:
    from statm_models.training.scoring import Scores
    from statm_models.training.task import Task


class Preset(NamedTuple):
    """A model's config, with the settings that it is trained with."""

    config: Config
    settings: Settings


@dataclass(frozen=True)
class PublishedWeights:
    """How to read the weights that a paper's authors published.

    Attributes:
        title: the published model's name, for messages.
        prefix: how some name in such a file starts, which tells it from the other files of its format.
        layout: from our model to the place of each published array.
        implied_config: from a file's arrays to the config that their shapes imply.
        unrecorded: from that config to the names of its fields that no shape tells. `load` warns of these.
        normalized: from the arrays as published to those that `layout` names.
        expect_trained: takes the model and a file's arrays, and raises if the model would run a part left untrained.
        layers: the classes of `statm_kernels` that `layout` also takes on their own.
    """

    title: str
    prefix: str
    layout: Callable[..., Mapping[str, Place]]
    implied_config: Callable[..., Config]
    unrecorded: Callable[..., Sequence[str]]
    normalized: Callable[[Mapping[str, Array]], Mapping[str, Array]] = dict
    expect_trained: Callable[..., None] | None = None
    layers: tuple[type[nn.Module], ...] = ()
    file_format: Literal["torch", "flax"] = "torch"


@dataclass(frozen=True)
class FrozenModel:
    """A published model that a family runs but never trains, such as a detector. It has no config."""

    title: str
    prefix: str  # as in `PublishedWeights`
    build: Callable[[StateDict], nn.Module]


@dataclass(frozen=True)
class Family:
    """One kind of model.

    Attributes:
        name: is stored in checkpoints, so it never changes.
        model: is built from a `config` alone.
        task_path, evaluate_path: as "module:name". Those modules need the extra [train], so they are imported on use.
            None for a model that is fitted to one video, and is neither trained nor scored on a data set.
    """

    name: str
    config: type[Config]
    model: type[nn.Module]
    presets: Mapping[str, Preset]
    task_path: str | None
    evaluate_path: str | None
    published: PublishedWeights | None = None
    frozen_models: tuple[FrozenModel, ...] = ()

    @property
    def task(self) -> type["Task"]:
        """The class that trains it."""
        return self._resolve(self.task_path)

    @property
    def evaluate(self) -> Callable[..., "Scores"]:
        """The function that scores it: it takes the model, a `Session` and options by keyword."""
        return self._resolve(self.evaluate_path)

    def _resolve(self, path: str | None) -> Any:
        if path is None:
            raise ValueError(f"a {self.name} model is fitted to one video, so only segment takes it")
        return pkgutil.resolve_name(path)
