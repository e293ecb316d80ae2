"""Which config and settings a run has, given its preset, its data, its starting weights and the user's overrides."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from statm_models.presets import Preset, expect_effective, unused_in
from statm_models.registry import family_of
from statm_models.util.progress import log
from statm_models.util.validation import validated


def values_of(recipe: Preset) -> dict[str, Any]:
    return asdict(recipe.config) | asdict(recipe.settings)


def new_recipe(preset: Preset, data: str, overrides: Mapping[str, Any], trained: object | None) -> Preset:
    """In rising precedence: the preset, its defaults for this data, the config of the starting weights, the overrides.

    Args:
        trained: the config of the starting weights, or None.
    """
    task = family_of(preset.config).task
    start = preset if trained is None else Preset(trained, preset.settings)
    defaults = _data_defaults(start, data, overrides)
    if trained is not None:
        free = vars(trained).keys() - set(task.set_by_data)
        defaults = {name: value for name, value in defaults.items() if name not in free}
    recipe = overridden(start, defaults | dict(overrides))

    unused = unused_in(recipe.config) | unused_in(recipe.settings)
    unused |= task.unused(*recipe, data, from_weights=trained is not None)
    expect_effective(unused, overrides, values_of(recipe), values_of(start) | defaults)
    if trained is not None:
        usual = asdict(preset.config) | defaults
        if taken := _differences(asdict(recipe.config), usual, overrides):
            log.warning(f"the starting weights keep their own config, which differs from the preset's: {taken}")
    return recipe


def stored_recipe(preset: Preset, stored: Mapping[str, Any]) -> Preset:
    """That of a `run.json`. A setting that is newer than the run takes its dataclass's default."""
    return Preset._make(
        validated(type(part), {name: stored[name] for name in asdict(part) if name in stored}) for part in preset
    )


def resumed_recipe(
    preset: Preset, data: str, overrides: Mapping[str, Any], stored: Preset, first_given: list[str]
) -> Preset:
    """What a command asks of an existing run: the stored values, whatever the preset is now, and its overrides.

    Args:
        first_given: the overrides of the command that started the run. To leave one out asks for the preset's value,
            so that a baseline is never answered with the ablation that is in its folder.
    """
    usual = values_of(preset) | _data_defaults(preset, data, overrides)
    dropped = {name: usual[name] for name in first_given if name not in overrides and name in usual}
    if "epochs" in dropped and "steps" not in overrides:
        dropped["steps"] = usual["steps"]
    recipe = overridden(stored, dropped | dict(overrides))
    if recipe == stored and (kept := _differences(values_of(stored), usual, overrides)):
        log.warning(f"the run keeps its stored settings, which differ from the preset's: {kept}")
    return recipe


def overridden(recipe: Preset, overrides: Mapping[str, Any]) -> Preset:
    overrides = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in overrides.items()}
    if "epochs" in overrides:
        overrides = {"steps": None, **overrides}
    return Preset._make(
        validated(type(part), {name: overrides.get(name, value) for name, value in asdict(part).items()})
        for part in recipe
    )


def _data_defaults(preset: Preset, data: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    defaults_for = family_of(preset.config).task.defaults_for
    try:
        asked, needed = overridden(preset, overrides), {}
    except ValueError:
        # An override may be valid only beside the data's defaults, as `anchor` is beside learned first slots.
        needed = defaults_for(*preset, data)
        asked = overridden(preset, needed | dict(overrides))
    return needed | defaults_for(*asked, data)


def _differences(values: Mapping[str, Any], usual: Mapping[str, Any], overrides: Mapping[str, Any]) -> str:
    given = {*overrides, "steps"} if "epochs" in overrides else set(overrides)
    return ", ".join(f"{name}={x!r}" for name, x in values.items() if name not in given and x != usual[name])
