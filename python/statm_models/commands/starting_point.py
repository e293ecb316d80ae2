"""Where a run starts from: trained weights, or its own last checkpoint."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from statm_models.commands.load import load_kind
from statm_models.commands.overrides import Overrides
from statm_models.commands.recipe import resumed_recipe, stored_recipe, values_of
from statm_models.commands.trainee import Trainee
from statm_models.families.record import Preset
from statm_models.storage.checkpoint import Progress, read_checkpoint
from statm_models.storage.checkpoint_folder import checkpoint_in
from statm_models.storage.config import Config, config_of
from statm_models.storage.state_dicts import expect_fit
from statm_models.training.run_folder import RunFolder
from statm_models.training.task import Task, TaskContext
from statm_models.util.files import errors_named

_LENGTH = ("steps", "epochs")


class Start(NamedTuple):
    """What a new run takes from a checkpoint."""

    weights: Mapping[str, Tensor]
    config: Config


def starting_point(weights: str | os.PathLike[str], trainee: Trainee, overrides: Overrides) -> Start:
    """Read the checkpoint `weights`. A model of the user's keeps its own config."""
    if trainee.model is not None:
        return Start(read_checkpoint(checkpoint_in(Path(weights))).weights, trainee.preset.config)
    assert trainee.family is not None
    config_fields = {field.name for field in fields(trainee.family.config)}
    changes = {name: value for name, value in overrides.items() if name in config_fields}
    model = load_kind(weights, trainee.family.model, changes)
    return Start(model.state_dict(), config_of(model))


def recipe_to_resume(
    folder: RunFolder, stored: Mapping[str, Any], trainee: Trainee, context: TaskContext, overrides: Overrides
) -> Preset:
    """The stored recipe, with any new length that the command names. `is_lengthened` judges that."""
    with errors_named(folder.path / "run.json", "is damaged ({})"):
        recipe = stored_recipe(trainee.preset, stored)
        first_overrides = list(map(str, stored.get("overrides", [])))
    asked = resumed_recipe(trainee.preset, trainee.task, context, overrides, recipe, first_overrides)
    may_differ = _LENGTH if overrides.keys() & _LENGTH else ()
    folder.expect({name: x for name, x in values_of(asked).items() if name not in may_differ}, values_of(recipe))
    return asked


def is_lengthened(task: Task, folder: RunFolder, stored: Mapping[str, Any], progress: Progress) -> bool:
    """Whether a finished run is asked for more steps. Raises for any other change of its length."""
    stored_steps = stored["steps"] or stored["epochs"] * task.steps_per_epoch
    if task.steps == stored_steps:
        return False
    if task.steps < stored_steps or progress.step < stored_steps or progress.awaits_validation:
        raise FileExistsError(
            f"{folder.path}: holds another run, whose steps is {stored_steps} and not {task.steps}; choose another "
            "output, or repeat that run's command to resume it. Once it has finished, it can be lengthened"
        )
    return True


def resume(task: Task, folder: RunFolder, *, fresh: bool, own_task: bool) -> tuple[Progress, dict[str, Tensor]]:
    """Load the newest checkpoint, if there is one. Gives its progress and its optimizer's state."""
    if not (files := folder.checkpoints()):
        # Its checkpoints may have been deleted for their size. Training it again would replace the result.
        if folder.result.exists():
            raise FileExistsError(f"{folder.path}: holds a trained model and no checkpoint; choose another output")
        if fresh:
            task.initialize()
        return Progress(), {}
    checkpoint = read_checkpoint(files[-1])
    # A user's optimizer may have no state, as plain SGD has none.
    if checkpoint.header.progress is None or not (checkpoint.optimizer or own_task):
        raise ValueError(f"{files[-1]}: holds no optimizer state, so the run cannot go on from it")
    take_weights(task.model, checkpoint.weights, files[-1])
    return checkpoint.header.progress, checkpoint.optimizer


def take_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Load `weights`, or raise an error that names their `source`."""
    try:
        expect_fit(model, weights)
    except ValueError as error:
        raise ValueError(f"{source}: is a checkpoint of another model; {error}") from None
    model.load_state_dict(weights)
