"""The record of STEVE and STATM-STEVE, with their presets."""

from statm_models.families.record import Family, Preset
from statm_models.families.steve.config import STEVEConfig, STEVESettings
from statm_models.families.steve.model import STEVE
from statm_models.families.steve.published_weights import PUBLISHED

STEVE_FAMILY = Family(
    name="steve",
    config=STEVEConfig,
    model=STEVE,
    presets={
        "steve": Preset(STEVEConfig(), STEVESettings()),
        "statm_steve": Preset(STEVEConfig(temporal="cs", residual="input"), STEVESettings(batch_size=12, frames=6)),
    },
    task_path="statm_models.families.steve.task:STEVETask",
    evaluate_path="statm_models.families.steve.evaluate:evaluate",
    published=PUBLISHED,
)
