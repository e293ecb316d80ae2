"""Models by name."""

from dataclasses import fields, replace
from typing import Any

from statm_models.savi.config import SAViConfig
from statm_models.savi.model import SAVi

PRESETS = {
    "savi_small": SAViConfig(fusion="none"),
    "statm_savi_small": SAViConfig(),
    "statm_savi_tiny": SAViConfig(
        dim=64,
        standardize=True,
        box_mlp_dim=128,
        encoder_layers=((32, 4, 4), (32, 3, 1)),
        iterations=2,
        corrector_qkv_dim=64,
        qkv_dim=64,
        mlp_dim=128,
        capacity=6,
        decoder="pixel",
        decoder_dim=32,
        targets=("rgb",),
    ),
}


def create(preset: str, **overrides: Any) -> SAVi:
    """A freshly initialised model, in training mode. The overrides are fields of `SAViConfig`."""
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}; the presets are {', '.join(PRESETS)}")
    known = [field.name for field in fields(PRESETS[preset])]
    if unknown := [name for name in overrides if name not in known]:
        raise ValueError(f"{preset} has no setting {', '.join(map(repr, unknown))}; it has {', '.join(known)}")
    return SAVi(replace(PRESETS[preset], **overrides))
