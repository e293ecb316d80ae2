"""Checks on what a `Task` returns, since a user may have written it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from statm_models.training.task import Task


def checked_losses(task: Task, returned: object) -> dict[str, Tensor]:
    """What `task.loss` returned, as scalars by name. The loss itself comes first, as "total"."""
    method = f"{type(task).__name__}.loss"
    match returned:
        case (Tensor() as loss, Mapping() as terms):
            pass
        case _:
            raise TypeError(f"{method} must return a tensor and a dict of more curves, as in: return loss, {{}}")
    if "total" in terms:
        raise ValueError(f'{method} returns a term named "total", which is the name of the loss itself')
    losses = {"total": loss} | {name: torch.as_tensor(x, device=loss.device) for name, x in terms.items()}
    for name, x in losses.items():
        if x.numel() != 1:
            raise ValueError(f"{method} must return means, but {name!r} has shape {list(x.shape)}")
    return {name: x.reshape(()) for name, x in losses.items()}


def checked_score(returned: Any, step: int) -> float:
    """A validation's score, as a float by which the best model can be chosen."""
    try:
        score = float(returned)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"validate must return one number, got {returned!r:.100}") from None
    if not math.isfinite(score):
        raise FloatingPointError(f"the validation score at step {step:,} is {score}, so no best model can be chosen")
    return score


def expect_own_optimizer(task: Task, optimizer: torch.optim.Optimizer) -> None:
    """Raise if the trainer could not save a user's optimizer, or would overwrite the learning rates given to it."""
    method = f"{type(task).__name__}.optimizer"
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"{method} must return one optimizer; a schedule belongs in learning_rates")
    parameters = set(task.model.parameters())
    if any(x not in parameters for group in optimizer.param_groups for x in group["params"]):
        raise ValueError(f"{method} has a parameter that is not the model's, and would not be saved; move it there")
    if _is_ours(task.optimizer) or not _is_ours(task.learning_rates):
        return
    learning_rate = task.settings.learning_rate
    for group in optimizer.param_groups:
        if group["lr"] not in (0, learning_rate):
            raise ValueError(
                f"{method} has lr={group['lr']}, which the setting learning_rate={learning_rate} would replace; "
                "pass lr=self.settings.learning_rate, or define learning_rates to give each group its own"
            )


def _is_ours(method: object) -> bool:
    return method.__module__.startswith("statm_models.")
