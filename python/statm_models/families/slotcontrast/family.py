"""The record of SlotContrast, with its presets."""

from statm_models.families.record import Family, Preset
from statm_models.families.slotcontrast.config import SlotContrastConfig, SlotContrastSettings
from statm_models.families.slotcontrast.model import SlotContrast
from statm_models.families.slotcontrast.published_weights import PUBLISHED

SLOTCONTRAST_FAMILY = Family(
    name="slotcontrast",
    config=SlotContrastConfig,
    model=SlotContrast,
    presets={
        "slotcontrast": Preset(SlotContrastConfig(), SlotContrastSettings()),
        "statm_slotcontrast": Preset(SlotContrastConfig(predictor="statm"), SlotContrastSettings()),
    },
    task_path="statm_models.families.slotcontrast.task:SlotContrastTask",
    evaluate_path="statm_models.tracking.evaluate:evaluate",
    published=PUBLISHED,
)
