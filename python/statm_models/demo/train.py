"""The demo's training loop. It writes no files, and starts seconds sooner than the trainer."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from statm_models.presets import PRESETS
from statm_models.savi.model import SAVi
from statm_models.training.soap import Soap, soap_schedule


def train(model: SAVi, loss_at: Callable[[float], Tensor], steps: int) -> Iterator[float]:
    """Minimise `loss_at(share of the steps done)`, yielding each step's loss."""
    settings, parameters = PRESETS["statm_savi_tiny"].settings, list(model.parameters())
    optimizer = Soap(parameters, settings.learning_rate)
    for step in range(steps):
        loss = loss_at(step / steps)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm, error_if_nonfinite=True, foreach=True)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * soap_schedule(step, settings.warmup_steps, steps)
        optimizer.step()
        yield loss.item()
