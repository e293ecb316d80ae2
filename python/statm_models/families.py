"""The kinds of model. The trainer, the evaluator and the checkpoint files know them only through this table."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from torch import nn

from statm_models.savi.config import SAViConfig
from statm_models.savi.model import SAVi
from statm_models.stket.config import STKETConfig
from statm_models.stket.model import STKET


@dataclass(frozen=True)
class Family:
    name: str  # stored in checkpoints, and the name of its package
    config: Any
    model: type[nn.Module]

    # These need the training stack, so they are imported when asked for.
    @property
    def task(self) -> Any:
        return pkgutil.resolve_name(f"statm_models.{self.name}.task:TASK")

    @property
    def evaluate(self) -> Any:
        return pkgutil.resolve_name(f"statm_models.{self.name}.evaluate:evaluate")


FAMILIES = {family.name: family for family in [Family("savi", SAViConfig, SAVi), Family("stket", STKETConfig, STKET)]}


def family_of(config: object) -> Family:
    for family in FAMILIES.values():
        if type(config) is family.config:
            return family
    raise TypeError("the model must come from create() or load()")
