"""The record of the models that `discover` fits. They have no preset, as nothing trains them."""

from statm_models.families.discovery.config import DiscoveryConfig
from statm_models.families.discovery.model import Discovery
from statm_models.families.record import Family

DISCOVERY_FAMILY = Family(
    name="discovery", config=DiscoveryConfig, model=Discovery, presets={}, task_path=None, evaluate_path=None
)
