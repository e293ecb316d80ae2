"""The record of the dynamics models, with their presets."""

from statm_models.families.dynamics.config import DynamicsConfig, DynamicsSettings
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.dynamics.published_weights import PUBLISHED
from statm_models.families.record import Family, Preset

DYNAMICS_FAMILY = Family(
    name="dynamics",
    config=DynamicsConfig,
    model=Dynamics,
    presets={
        "slotformer": Preset(DynamicsConfig(kind="slotformer"), DynamicsSettings()),
        "statm_dynamics": Preset(DynamicsConfig(), DynamicsSettings()),
    },
    task_path="statm_models.families.dynamics.task:DynamicsTask",
    evaluate_path="statm_models.families.dynamics.evaluate:evaluate",
    published=PUBLISHED,
)
