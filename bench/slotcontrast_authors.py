"""SlotContrast as its authors' code builds it, from a clone of github.com/martius-lab/slotcontrast.

Their code needs omegaconf, einops and webdataset.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from statm_models import create, load_weights
from statm_models.families.slotcontrast.model import SlotContrast

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class AuthorsTrainer:
    """Their model for MOVi-C, with their optimiser and schedule.

    Args:
        clone: the folder of their repository.
        overrides: of their config, such as "globals.NUM_SLOTS=7".
    """

    def __init__(self, clone: Path, overrides: Sequence[str] = ()) -> None:
        sys.path.insert(0, str(clone))
        configuration = importlib.import_module("slotcontrast.configuration")
        models = importlib.import_module("slotcontrast.models")
        self.config = configuration.load_config(clone / "configs/slotcontrast/movi_c.yaml", list(overrides))
        self.model: Any = models.build(self.config.model, self.config.optimizer)
        built = self.model.configure_optimizers()
        self.optimizer = built["optimizer"]
        self.schedule = built["lr_scheduler"]["scheduler"]

    def step(self, video: Tensor, max_grad_norm: float = 0.05) -> Tensor:
        """One update as Lightning makes it, on a video [B, T, 3, size, size] in [0, 1]. Gives the loss."""
        mean = torch.tensor(_IMAGENET_MEAN)[:, None, None]
        std = torch.tensor(_IMAGENET_STD)[:, None, None]
        loss, _ = self.model.compute_loss(self.model({"video": (video - mean) / std}))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loss.detach()

    def as_ours(self, **overrides: object) -> SlotContrast:
        """Our model with these weights."""
        model = create("slotcontrast", **overrides)
        load_weights(model, self.model.state_dict())
        return model
