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
from statm_models.training.task import Examples, Task, Validate
from statm_models.training.task_checks import checked_losses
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
    if has_own_validate(task, family):
        if data is not None or metric is not None:
            name = "validation_metric" if data is None else "validation_data"
            raise ValueError(f"{type(task).__name__} defines validate, which {name} would replace; keep one of them")
        return task.validate
    if data is None and metric is None:
        if task.validates:
            return task.validate
        if settings.validate_every is None:
            return None

    if metric == "loss" or family is None or isinstance(data or task.context.data, UserDataset):
        if metric not in (None, "loss"):
            raise ValueError(f"validation_metric must be loss for your own Dataset or model, got {metric!r}")
        if data is None:
            raise ValueError("validating by the loss needs validation_data, which holds only the held-out examples")
        held_out = type(task)(task.model, settings, replace(task.context, data=data))
        if isinstance(data, str) and _are_same(held_out.examples, task.examples):
            raise ValueError(f"{data}: the loss would be that of the training examples; name held-out ones alone")
        return partial(_negative_loss, held_out, replace(order, examples=held_out.examples), workers, task.steps - 1)

    scored = replace(task.context, data=data or task.context.data)
    metric = metric or task.default_metric(scored.path)
    session = Session(scored.path, scored.device, batch_size=None, workers=workers, load_model=scored.load_model)
    options = task.validation_options(own_data=data is not None)
    return partial(_signed_metric, partial(family.evaluate, task.model, session, **options), metric)


def has_own_validate(task: Task, family: Family | None) -> bool:
    """Whether the user wrote the task's `validate`."""
    return type(task).validate not in (Task.validate, (family.task if family else Task).validate)


def _are_same(first: Examples, second: Examples) -> bool:
    return (first.fingerprint, first.content) == (second.fingerprint, second.content)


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
    """The mean over each example once. It is always the last step's loss, so that the scores can be compared."""
    examples = order.examples.at_step(last_step)
    order = replace(order, examples=examples, first_step=0, seed=0, has_curriculum=False, end=len(examples))
    all_parts = range(task.steps_per_epoch * order.accumulate)
    sizes = [size for part in all_parts if (size := len(order.positions(part)))]
    total = torch.zeros((), device=device)
    for part, batch in enumerate(read_ahead(order.batch, len(sizes), workers, device)):
        reseed(order.model_seed(part), device)
        losses = checked_losses(task, task.loss(task.to_device(batch, device), last_step))
        total += sizes[part] * losses["total"].float()
    if order.ranks > 1:
        distributed.all_reduce(total)
    return -total.item() / len(examples)
