"""The list of families, and through them of presets. The commands look models up here."""

from torch import nn

from statm_models.families.aloe.family import ALOE_FAMILY
from statm_models.families.discovery.family import DISCOVERY_FAMILY
from statm_models.families.dynamics.family import DYNAMICS_FAMILY
from statm_models.families.extractor.family import EXTRACTOR_FAMILY
from statm_models.families.record import Family, Preset, PublishedWeights
from statm_models.families.savi.family import SAVI_FAMILY
from statm_models.families.slotcontrast.family import SLOTCONTRAST_FAMILY
from statm_models.families.steve.family import STEVE_FAMILY
from statm_models.families.stket.family import STKET_FAMILY
from statm_models.storage.config import OWN_MODEL

FAMILIES = {
    family.name: family
    for family in (
        SAVI_FAMILY,
        STEVE_FAMILY,
        SLOTCONTRAST_FAMILY,
        DISCOVERY_FAMILY,
        EXTRACTOR_FAMILY,
        DYNAMICS_FAMILY,
        ALOE_FAMILY,
        STKET_FAMILY,
    )
}
PRESETS = {name: preset for family in FAMILIES.values() for name, preset in family.presets.items()}


def register(family: Family) -> None:
    """Add a family of your own, so that `create`, `train`, `load` and `evaluate` know its presets and checkpoints."""
    if family.name in (*FAMILIES, OWN_MODEL):
        raise ValueError(f"there is already a family named {family.name!r}")
    if taken := family.presets.keys() & PRESETS.keys():
        raise ValueError(f"there is already a preset named {min(taken)!r}")
    if any(family.config is other.config for other in FAMILIES.values()):
        raise ValueError(f"{family.config.__name__} is the config of another family; subclass it")
    FAMILIES[family.name] = family
    PRESETS.update(family.presets)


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
