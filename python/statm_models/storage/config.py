"""What stored files need to know about a model's config, whatever its family."""

from dataclasses import Field, is_dataclass
from typing import Any, ClassVar, Protocol

from torch import nn

# The family of a model that only its user can build. Its checkpoints have no config.
OWN_MODEL = "own"


class Config(Protocol):
    """A frozen dataclass of JSON values, from which a model is built."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


def config_of(model: nn.Module) -> Config:
    """The config that `model` was built from. Raises TypeError for a module that has none."""
    config: object = getattr(model, "config", None)
    if not is_dataclass(config) or isinstance(config, type):
        raise TypeError("the model must come from create() or load()")
    return config
