"""The record of Aloe, with its preset."""

from statm_models.families.aloe.config import AloeConfig, AloeSettings
from statm_models.families.aloe.model import Aloe
from statm_models.families.aloe.published_weights import PUBLISHED
from statm_models.families.record import Family, Preset

ALOE_FAMILY = Family(
    name="aloe",
    config=AloeConfig,
    model=Aloe,
    presets={"aloe": Preset(AloeConfig(), AloeSettings())},
    task_path="statm_models.families.aloe.task:AloeTask",
    evaluate_path="statm_models.families.aloe.evaluate:evaluate",
    published=PUBLISHED,
)
