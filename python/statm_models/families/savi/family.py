"""The record of SAVi and STATM-SAVi."""

from statm_models.families.record import Family
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.model import SAVi
from statm_models.families.savi.presets import PRESETS
from statm_models.families.savi.published_weights import PUBLISHED

SAVI_FAMILY = Family(
    name="savi",
    config=SAViConfig,
    model=SAVi,
    presets=PRESETS,
    task_path="statm_models.families.savi.task:SAViTask",
    evaluate_path="statm_models.tracking.evaluate:evaluate",
    published=PUBLISHED,
)
