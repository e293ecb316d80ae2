"""Which config and settings a run has, given its preset, its data, its starting weights and the user's overrides."""

import os
from collections.abc import Mapping
from dataclasses import asdict

from statm_models.commands.overrides import Overrides, expect_effective, unused_in
from statm_models.families.record import Preset
from statm_models.storage.config import Config
from statm_models.training.task import Task, TaskContext
from statm_models.util.progress import log
from statm_models.util.validation import validated


def values_of(recipe: Preset) -> dict[str, object]:
    """Every field of the config and the settings, by name."""
    return asdict(recipe.config) | asdict(recipe.settings)


def new_recipe(
    preset: Preset, task: type[Task], context: TaskContext, overrides: Overrides, trained: Config | None
) -> Preset:
    """In rising precedence: the preset, its defaults for this data, the config of the starting weights, the overrides.

    Args:
        trained: the config of the starting weights, or None.
    """
    start = preset if trained is None else Preset(trained, preset.settings)
    defaults = _data_defaults(start, task, context, overrides)
    if trained is not None:
        free = vars(trained).keys() - set(task.set_by_data)
        defaults = {name: value for name, value in defaults.items() if name not in free}
    recipe = overridden(start, defaults | dict(overrides))

    unused = unused_in(recipe.config) | unused_in(recipe.settings)
    unused |= task.unused(recipe.config, recipe.settings, context.data, from_weights=trained is not None)
    expect_effective(unused, overrides, values_of(recipe), values_of(start) | defaults)
    if trained is not None:
        usual = asdict(preset.config) | defaults
        if taken := _differences(asdict(recipe.config), usual, overrides):
            log.warning(f"the starting weights keep their own config, which differs from the preset's: {taken}")
    return recipe


def stored_recipe(preset: Preset, stored: Mapping[str, object]) -> Preset:
    """The recipe in a `run.json`. A setting that is newer than the run takes its dataclass's default."""
    config = {name: stored[name] for name in asdict(preset.config) if name in stored}
    settings = {name: stored[name] for name in asdict(preset.settings) if name in stored}
    return Preset(validated(type(preset.config), config), validated(type(preset.settings), settings))


def resumed_recipe(
    preset: Preset,
    task: type[Task],
    context: TaskContext,
    overrides: Overrides,
    stored: Preset,
    first_overrides: list[str],
) -> Preset:
    """What a command asks of an existing run: the stored values, whatever the preset is now, and its overrides.

    Args:
        first_overrides: those of the command that started the run. To leave one out asks for the preset's value,
            so that a baseline is never answered with the ablation that is in its folder.
    """
    usual = values_of(preset) | _data_defaults(preset, task, context, overrides)
    dropped = {name: usual[name] for name in first_overrides if name not in overrides and name in usual}
    if "epochs" in dropped and "steps" not in overrides:
        dropped["steps"] = usual["steps"]
    recipe = overridden(stored, dropped | dict(overrides))
    if recipe == stored and (differing := _differences(values_of(stored), usual, overrides)):
        log.warning(f"the run keeps its stored settings, which differ from the preset's: {differing}")
    return recipe


def overridden(recipe: Preset, overrides: Overrides) -> Preset:
    """The recipe with those values, checked. To set `epochs` unsets `steps`."""
    overrides = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in overrides.items()}
    if "epochs" in overrides:
        overrides = {"steps": None, **overrides}
    config = {name: overrides.get(name, value) for name, value in asdict(recipe.config).items()}
    settings = {name: overrides.get(name, value) for name, value in asdict(recipe.settings).items()}
    return Preset(validated(type(recipe.config), config), validated(type(recipe.settings), settings))


def _data_defaults(preset: Preset, task: type[Task], context: TaskContext, overrides: Overrides) -> dict[str, object]:
    defaults_for = task.defaults_for
    needed: dict[str, object] = {}
    try:
        asked = overridden(preset, overrides)
    except ValueError:
        # An override may be valid only beside the data's defaults, as `anchor` is beside learned first slots.
        needed = defaults_for(preset.config, preset.settings, context)
        asked = overridden(preset, needed | dict(overrides))
    return needed | defaults_for(asked.config, asked.settings, context)


def _differences(values: Mapping[str, object], usual: Mapping[str, object], overrides: Overrides) -> str:
    """The values that are not the usual ones though no override set them, as text."""
    chosen = {*overrides, "steps"} if "epochs" in overrides else set(overrides)
    return ", ".join(f"{name}={x!r}" for name, x in values.items() if name not in chosen and x != usual[name])
