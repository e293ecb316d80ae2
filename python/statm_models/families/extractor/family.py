"""The record of the CLEVRER extractors, with their presets."""

from statm_models.families.extractor.config import ExtractorConfig, ExtractorSettings
from statm_models.families.extractor.model import Extractor
from statm_models.families.extractor.published_weights import PUBLISHED
from statm_models.families.record import Family, Preset

EXTRACTOR_FAMILY = Family(
    name="extractor",
    config=ExtractorConfig,
    model=Extractor,
    presets={
        "savi_clevrer": Preset(ExtractorConfig(), ExtractorSettings()),
        "statm_savi_clevrer": Preset(ExtractorConfig(predictor="statm"), ExtractorSettings()),
    },
    task_path="statm_models.families.extractor.task:ExtractorTask",
    evaluate_path="statm_models.families.extractor.evaluate:evaluate",
    published=PUBLISHED,
)
