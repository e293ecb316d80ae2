"""The record of STKET, with its presets."""

from statm_models.families.record import Family, Preset
from statm_models.families.stket.config import STKETConfig, STKETSettings
from statm_models.families.stket.model import STKET
from statm_models.families.stket.published_weights import DETECTOR, PUBLISHED

_AS_IN_THE_PAPER = STKETConfig(
    matching="iou",
    sta_input="concat",
    sta_span="frames",
    sta_layers=1,
    sta_feed_forward=False,
    learn_knowledge=False,
    transitions="all",
)

STKET_FAMILY = Family(
    name="stket",
    config=STKETConfig,
    model=STKET,
    presets={
        "stket": Preset(STKETConfig(), STKETSettings()),
        "stket_paper": Preset(_AS_IN_THE_PAPER, STKETSettings()),
    },
    task_path="statm_models.families.stket.task:STKETTask",
    evaluate_path="statm_models.families.stket.evaluate:evaluate",
    published=PUBLISHED,
    frozen_models=(DETECTOR,),
)
