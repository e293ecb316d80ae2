"""How a run scores its model as it trains, which decides the model that it keeps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import distributed

from statm_models.data.user_dataset import UserDataset
from statm_models.families.record import Family
from statm_models.training.order import Order
from statm_models.training.scoring import Scores, Session
from statm_models.training.task import Task, Validate
from statm_models.util.devices import reseed
from statm_models.util.prefetch import read_ahead

# A metric whose name ends so is better when lower, and its score is its negative.
_ERRORS = ("mse", "lpips", "loss", "error")


def validation_of(
    task: Task, family: Family | None, data: str | UserDataset | None, order: Order, workers: int
) -> Validate | None:
    """What scores the model, or None if the run does not validate.

    Args:
        data: the held-out data that the user named, if any.
        order: of the training examples, whose batches those of a validation loss are split like.
    """
    settings = task.settings
    metric = settings.validation_metric
    if data is None and metric is None:
        users_own = type(task).validate is not (family.task if family else Task).validate
        if task.validates or users_own:
            return task.validate
        if settings.validate_every is None:
            return None

    if metric == "loss" or family is None or isinstance(data or task.context.data, UserDataset):
        if metric not in (None, "loss"):
            raise ValueError(f"validation_metric must be loss for your own Dataset or model, got {metric!r}")
        if data is None:
            raise ValueError("validating by the loss needs validation_data, which holds only the held-out examples")
        held_out = type(task)(task.model, settings, replace(task.context, data=data))
        return partial(_negative_loss, held_out, replace(order, examples=held_out.examples), workers, task.steps - 1)

    scored = replace(task.context, data=data or task.context.data)
    metric = metric or task.default_metric(scored.path)
    session = Session(scored.path, scored.device, batch_size=None, workers=workers, load_model=scored.load_model)
    options = task.validation_options(own_data=data is not None)
    return partial(_signed_metric, partial(family.evaluate, task.model, session, **options), metric)


def _signed_metric(evaluate: Callable[[], Scores], metric: str | None, device: torch.device, step: int) -> float:
    try:
        metrics = evaluate().metrics
    except ValueError as error:
        remedy = "data without ground truth needs validation_data and validation_metric=loss"
        raise ValueError(f"cannot validate: {error}; {remedy}") from None
    defined = {name: value for name, value in metrics.items() if value is not None}
    if metric not in defined:
        raise ValueError(f"validation_metric must be loss or one of {', '.join(defined)}, got {metric!r}")
    return -defined[metric] if metric.endswith(_ERRORS) else defined[metric]


def _negative_loss(task: Task, order: Order, workers: int, last_step: int, device: torch.device, step: int) -> float:
    """Over one pass, in whole batches. It is always the last step's loss, so that the scores can be compared."""
    order = replace(order, examples=order.examples.at_step(last_step), first_step=0, seed=0, has_curriculum=False)
    parts = task.steps_per_epoch * order.accumulate
    total = torch.zeros((), device=device)
    for part, batch in enumerate(read_ahead(order.batch, parts, workers, device)):
        reseed(order.model_seed(part), device)
        loss, _ = task.loss(task.to_device(batch, device), last_step)
        total += loss
    if order.ranks > 1:
        distributed.all_reduce(total)
    return -total.item() / (parts * order.ranks)
