"""Models by name, each with the settings that it is trained with."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from statm_models.families.aloe.config import AloeConfig, AloeSettings
from statm_models.families.dynamics.config import DynamicsConfig, DynamicsSettings
from statm_models.families.extractor.config import ExtractorConfig, ExtractorSettings
from statm_models.families.savi.presets import PRESETS as SAVI_PRESETS
from statm_models.families.steve.config import STEVEConfig, STEVESettings
from statm_models.families.stket.config import STKETConfig, STKETSettings
from statm_models.registry import family_of


class Preset(NamedTuple):
    config: Any
    settings: Any


_STKET_PAPER = STKETConfig(
    matching="iou",
    sta_input="concat",
    sta_span="frames",
    sta_layers=1,
    sta_feed_forward=False,
    learn_knowledge=False,
    transitions="all",
)

PRESETS = {
    **{name: Preset(config, settings) for name, (config, settings) in SAVI_PRESETS.items()},
    "steve": Preset(STEVEConfig(), STEVESettings()),
    "statm_steve": Preset(STEVEConfig(temporal="cs", residual="input"), STEVESettings(batch_size=12, frames=6)),
    "savi_clevrer": Preset(ExtractorConfig(), ExtractorSettings()),
    "statm_savi_clevrer": Preset(ExtractorConfig(predictor="statm"), ExtractorSettings()),
    "slotformer": Preset(DynamicsConfig(kind="slotformer"), DynamicsSettings()),
    "statm_dynamics": Preset(DynamicsConfig(), DynamicsSettings()),
    "aloe": Preset(AloeConfig(), AloeSettings()),
    "stket": Preset(STKETConfig(), STKETSettings()),
    "stket_paper": Preset(_STKET_PAPER, STKETSettings()),
}


def preset_named(name: str) -> Preset:
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; the presets are {', '.join(PRESETS)}")
    return PRESETS[name]


def expect_known(owner: str, names: Iterable[str], *records: Any) -> None:
    """Each of `names` is a field of one of the dataclasses."""
    known = [field.name for record in records for field in fields(record)]
    for name in names:
        if name not in known:
            hint = "".join(f"did you mean {close}? " for close in difflib.get_close_matches(name, known, 1))
            raise ValueError(f"{owner} has no setting {name!r}; {hint}it has {', '.join(known)}")


def unused_in(record: object) -> dict[str, str]:
    """The fields of a config or of settings that have no effect beside its other values, each with the reason."""
    return record.unused() if hasattr(record, "unused") else {}


def expect_effective(
    unused: Mapping[str, str], given: Iterable[str], values: Mapping[str, object], before: Mapping[str, object]
) -> None:
    """Refuse a change that would change nothing, since an ablation over it would be a fake.

    Args:
        unused: by a setting's name, why it has no effect.
        given: the names that the user set.
        values: every setting, with the user's changes.
        before: every setting, without them. To repeat one of these is no change.
    """
    for name in given:
        if name in unused and values[name] != before[name]:
            raise ValueError(f"{name}={values[name]!r} would have no effect: {unused[name]}")


def create(preset: str, **overrides: Any) -> Any:
    """A freshly initialised model, in training mode. The overrides are fields of the preset's config."""
    usual = preset_named(preset).config
    expect_known(preset, overrides, usual)
    config = replace(usual, **overrides)
    expect_effective(unused_in(config), overrides, vars(config), vars(usual))
    return family_of(config).model(config)
