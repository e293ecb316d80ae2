"""What a call of `train` trains: a preset, or the user's own model or task."""

import hashlib
from dataclasses import asdict, dataclass
from typing import NamedTuple

from torch import nn

from statm_models.commands.rebuild import rebuilt, unwrapped
from statm_models.families.record import Family, Preset
from statm_models.registry import family_of, preset_named
from statm_models.storage.config import OWN_MODEL, Config, config_of
from statm_models.training.task import Task


@dataclass(frozen=True)
class _NoConfig:
    """That of a model that the user built."""


class Trainee(NamedTuple):
    """The model to train, and how.

    Attributes:
        name: the preset's, or the class name of the user's model.
        preset: the config and the settings before any override.
        family: None without a preset.
        model: the user's. If None, the family builds one.
        identity: the entries of `run.json` by which a resumed run knows the user's model and task.
    """

    name: str
    preset: Preset
    family: Family | None
    task: type[Task]
    model: nn.Module | None
    identity: dict[str, object]

    @property
    def has_own_task(self) -> bool:
        """Whether the user passed the task."""
        return self.identity["own_task"] is not None

    def built(self, config: Config) -> nn.Module:
        """The model, with that config."""
        if self.model is None:
            assert self.family is not None
            return self.family.model(config)
        has = asdict(self.preset.config)
        if needed := [f"{name}={value!r}" for name, value in asdict(config).items() if value != has[name]]:
            raise ValueError(f"this run needs a model with {', '.join(needed)}; give that to create()")
        return self.model

    def stored_family(self) -> str:
        """What checkpoints call the model's family. `load` could not build an edited model."""
        if self.family is None:
            return OWN_MODEL
        if self.model is not None:
            try:
                rebuilt(self.model)
            except ValueError:
                return OWN_MODEL
        return self.family.name


def trainee_of(preset: str | None, model: nn.Module | None, task: type[Task] | None) -> Trainee:
    """From the arguments of `train` with these names."""
    if not isinstance(preset, str | None):
        raise TypeError(f"preset must be a name or None, got {type(preset).__name__}; pass a model as model=")
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if task is not None and not (isinstance(task, type) and issubclass(task, Task)):
        raise TypeError(f"task must be a subclass of statm_models.Task, got {task!r:.100}")
    identity: dict[str, object] = {"preset": preset, "own_model": None, "own_task": task and task.__qualname__}
    if model is not None:
        model = unwrapped(model)
        identity["own_model"] = _described(model)
    if preset is None:
        if model is None or task is None:
            raise TypeError("without a preset, train needs both model= and task=")
        return Trainee(type(model).__name__, Preset(_NoConfig(), task.default_settings), None, task, model, identity)

    default = preset_named(preset)
    family = family_of(default.config)
    if model is not None:
        if not isinstance(model, family.model):
            raise TypeError(
                f"{preset} trains a {family.model.__name__}, as create() gives, and not a {type(model).__name__}; "
                "for any other model, leave out the preset and pass task="
            )
        default = Preset(config_of(model), default.settings)
    return Trainee(preset, default, family, task or family.task, model, identity)


def _described(model: nn.Module) -> str:
    """Its class, and a digest of its layers' classes and its parameters' shapes."""
    layers = [(name, type(layer).__name__) for name, layer in model.named_modules()]
    parameters = [(name, tuple(x.shape), x.requires_grad) for name, x in model.named_parameters()]
    return f"{type(model).__name__} ({hashlib.sha256(repr((layers, parameters)).encode()).hexdigest()[:12]})"
