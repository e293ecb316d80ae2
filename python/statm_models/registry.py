"""The kinds of model. The trainer, the evaluator and the checkpoint files know them only through this table."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from torch import nn

from statm_models.families.aloe.config import AloeConfig
from statm_models.families.aloe.model import Aloe
from statm_models.families.dynamics.config import DynamicsConfig
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.config import ExtractorConfig
from statm_models.families.extractor.model import Extractor
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.model import SAVi
from statm_models.families.steve.config import STEVEConfig
from statm_models.families.steve.model import STEVE
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.model import STKET


@dataclass(frozen=True)
class Family:
    name: str  # stored in checkpoints
    config: Any
    model: type[nn.Module]
    # These need the training stack, so they are named here and imported when asked for.
    task_name: str
    evaluate_name: str

    @property
    def task(self) -> Any:
        return pkgutil.resolve_name(f"statm_models.{self.task_name}")

    @property
    def evaluate(self) -> Any:
        return pkgutil.resolve_name(f"statm_models.{self.evaluate_name}")


FAMILIES = {
    family.name: family
    for family in (
        Family("savi", SAViConfig, SAVi, "families.savi.task:SAViTask", "tracking.evaluate:evaluate"),
        Family("steve", STEVEConfig, STEVE, "families.steve.task:STEVETask", "tracking.evaluate:evaluate_in_clips"),
        Family(
            "extractor",
            ExtractorConfig,
            Extractor,
            "families.extractor.task:ExtractorTask",
            "families.extractor.evaluate:evaluate",
        ),
        Family(
            "dynamics",
            DynamicsConfig,
            Dynamics,
            "families.dynamics.task:DynamicsTask",
            "families.dynamics.evaluate:evaluate",
        ),
        Family("aloe", AloeConfig, Aloe, "families.aloe.task:AloeTask", "families.aloe.evaluate:evaluate"),
        Family("stket", STKETConfig, STKET, "families.stket.task:STKETTask", "families.stket.evaluate:evaluate"),
    )
}


def family_of(config: object) -> Family:
    for family in FAMILIES.values():
        if type(config) is family.config:
            return family
    raise TypeError("the model must come from create() or load()")
