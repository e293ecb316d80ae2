"""The list of families, and through them of presets. The commands look models up here."""

from torch import nn

from statm_models.families.aloe.family import ALOE_FAMILY
from statm_models.families.dynamics.family import DYNAMICS_FAMILY
from statm_models.families.extractor.family import EXTRACTOR_FAMILY
from statm_models.families.record import Family, Preset, PublishedWeights
from statm_models.families.savi.family import SAVI_FAMILY
from statm_models.families.slotcontrast.family import SLOTCONTRAST_FAMILY
from statm_models.families.steve.family import STEVE_FAMILY
from statm_models.families.stket.family import STKET_FAMILY

FAMILIES = {
    family.name: family
    for family in (
        SAVI_FAMILY,
        STEVE_FAMILY,
        SLOTCONTRAST_FAMILY,
        EXTRACTOR_FAMILY,
        DYNAMICS_FAMILY,
        ALOE_FAMILY,
        STKET_FAMILY,
    )
}
PRESETS = {name: preset for family in FAMILIES.values() for name, preset in family.presets.items()}


def preset_named(name: str) -> Preset:
    """The preset with that name, or an error that lists them all."""
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; the presets are {', '.join(PRESETS)}")
    return PRESETS[name]


def family_of(config: object) -> Family:
    """The family whose config this is."""
    for family in FAMILIES.values():
        if type(config) is family.config:
            return family
    raise TypeError("the model must come from create() or load()")


def published_weights_of(module: nn.Module) -> PublishedWeights:
    """How published weights go into this model, or into this single layer."""
    for family in FAMILIES.values():
        if family.published is not None and isinstance(module, (family.model, *family.published.layers)):
            return family.published
    raise TypeError(f"module must be a model from create(), a STATM or a SlotAttention, got {type(module).__name__}")
