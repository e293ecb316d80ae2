"""`create`: a new model from a preset. It needs only torch."""

from dataclasses import replace
from typing import Any

from statm_models.commands.overrides import expect_config_effective, expect_known
from statm_models.registry import family_of, preset_named


def create(preset: str, **overrides: object) -> Any:
    """A freshly initialised model, in training mode. Its class depends on the preset.

    Args:
        overrides: fields of the preset's config.
    """
    default = preset_named(preset).config
    expect_known(preset, overrides, default)
    config = replace(default, **overrides)
    expect_config_effective(config, default, overrides)
    return family_of(config).model(config)
