"""`train`: start a run, or resume it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset

from statm_kernels.toolkit import expect_positive
from statm_models.commands.load import load_model
from statm_models.commands.overrides import Overrides, expect_known, with_keywords
from statm_models.commands.placement import Placement, placement_of
from statm_models.commands.recipe import new_recipe, values_of
from statm_models.commands.starting_point import (
    Start,
    is_lengthened,
    recipe_to_resume,
    resume,
    starting_point,
    take_weights,
)
from statm_models.commands.trainee import Trainee, trainee_of
from statm_models.commands.validation import has_own_validate, validation_of
from statm_models.data.user_dataset import UserDataset
from statm_models.families.record import Preset
from statm_models.storage.checkpoint import Progress, read_checkpoint
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder
from statm_models.training.task import Task, TaskContext, Validate
from statm_models.training.task_checks import checked_score
from statm_models.util.devices import evaluating, seeded
from statm_models.util.progress import log

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from statm_models.training.loggers import LoggerChoice

Data = str | os.PathLike[str] | Dataset


@dataclass(frozen=True)
class Run:
    """How a call of `train` ended."""

    folder: Path
    checkpoint: Path  # the result of a run that finished, or that a callback stopped; otherwise the newest
    step: int
    steps: int
    loss: float | None  # of the last step that this call took
    stop_signal: int  # that ended it early, or 0


class _Observers(NamedTuple):
    loggers: "list[LoggerChoice]"
    callbacks: "list[Callback]"


@dataclass(frozen=True)
class _Request:
    """The arguments of a call of `train`, checked."""

    trainee: Trainee
    overrides: Overrides
    weights: str | None
    held_out: str | UserDataset | None
    context: TaskContext
    folder: RunFolder
    stored: dict[str, Any] | None  # the folder's `run.json` when the call began, if it held a run
    placement: Placement
    accumulate: int
    checkpoint_every: int
    observers: _Observers


class _Ending(NamedTuple):
    progress: Progress
    loss: float | None
    stop_signal: int


def train(
    preset: str | None = None,
    data: Data | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    model: nn.Module | None = None,
    task: type[Task] | None = None,
    weights: str | os.PathLike[str] | None = None,
    validation_data: Data | None = None,
    logger: "LoggerChoice | Sequence[LoggerChoice]" = (),
    callbacks: "Callback | Sequence[Callback]" = (),
    device: str | None = None,
    accumulate: int = 1,
    workers: int | None = None,
    checkpoint_every: int = 1000,
    cache: str | os.PathLike[str] | None = None,
    overrides: Overrides | None = None,
    **keywords: object,
) -> Run:
    """Train a preset in the folder `out`, `runs/PRESET` by default. The same call again resumes it.

    More `steps` or `epochs` lengthen a finished run. Under torchrun, each process makes this call. SIGTERM and Ctrl-C
    save a checkpoint, and then it returns.

    Args:
        data: a folder, a built-in name, or your own Dataset.
        model: is trained in place, and ends with the run's result. With a preset it is one from `create`, which may
            be edited. Without, it is any module, and needs a `task`.
        task: a subclass of `Task` that takes the place of the preset's.
        weights: a checkpoint to start from. Its config takes the place of the preset's.
        validation_data: held-out data, in place of the validation split of `data`.
        logger: Lightning's loggers, or "csv" or "wandb", beside TensorBoard.
        callbacks: Lightning's.
        accumulate: the parts that each rank's share of a batch is split into.
        workers: loader processes for each rank.
        cache: a folder for decoded videos and detector features, which runs can share; `out/cache` by default.
        overrides: fields of the preset's config and training settings.
        keywords: more overrides, so that `steps=2` is short for `overrides={"steps": 2}`.
    """
    overrides = with_keywords(overrides, keywords)
    trainee = trainee_of(preset, model, task)
    expect_known(trainee.name, overrides, trainee.preset.config, trainee.preset.settings)
    expect_positive(accumulate=accumulate, checkpoint_every=checkpoint_every)
    observers = _observers(logger, callbacks)
    placement = placement_of(device, workers)

    folder = RunFolder(Path(out or Path("runs", trainee.name)))
    stored = folder.stored()
    # Only version 0.1 recorded no digest of the data's content.
    resumes_v0_1 = stored is not None and "content" not in stored
    cache = Path(cache or folder.cache)
    context = TaskContext(trainee.stored_family(), _source(data), cache, placement.device, load_model, resumes_v0_1)
    request = _Request(
        trainee=trainee,
        overrides=overrides,
        weights=os.fspath(weights) if weights else None,
        held_out=None if validation_data is None else _source(validation_data),
        context=context,
        folder=folder,
        stored=stored,
        placement=placement,
        accumulate=accumulate,
        checkpoint_every=checkpoint_every,
        observers=observers,
    )

    recipe, start = _recipe_and_start(request)
    with seeded(recipe.settings.seed, placement.device):
        trained = _model_to_train(request, recipe, start)
        del start  # a second copy of the weights
        with _claimed(request):
            job = trainee.task(trained, recipe.settings, context)
            ending = _train_to_the_end(request, recipe, job)
    return _outcome(request, job, ending)


def _observers(logger: object, callbacks: object) -> _Observers:
    loggers = _as_list(logger)
    if loggers:
        from statm_models.training.loggers import expect_loggers

        expect_loggers(loggers)
    return _Observers(loggers, _as_list(callbacks))


def _recipe_and_start(request: _Request) -> tuple[Preset, Start | None]:
    """The run's config and settings, and the weights that a new run starts from."""
    trainee = request.trainee
    start = None
    if request.stored is None:
        if request.weights:
            start = starting_point(request.weights, trainee, request.overrides)
        recipe = new_recipe(trainee.preset, trainee.task, request.context, request.overrides, start and start.config)
    else:
        request.folder.expect(_call_identity(request), request.stored)
        recipe = recipe_to_resume(request.folder, request.stored, trainee, request.context, request.overrides)
    batch_size = recipe.settings.batch_size
    ranks = request.placement.ranks
    if batch_size % (ranks * request.accumulate):
        raise ValueError(f"batch_size {batch_size} does not divide among {ranks} ranks x {request.accumulate} parts")
    return recipe, start


def _model_to_train(request: _Request, recipe: Preset, start: Start | None) -> nn.Module:
    model = request.trainee.built(recipe.config)
    if start is not None:
        take_weights(model, start.weights, request.weights)
    if not model.training:
        model.train()
    return model


@contextmanager
def _claimed(request: _Request) -> Iterator[None]:
    """A context in which the folder is this run's. Rank 0 answers for all, as the others may see what it writes."""
    if request.placement.rank != 0:
        yield
        return
    with request.folder.locked():
        if request.folder.stored() != request.stored:
            raise FileExistsError(f"{request.folder.path}: another process has just trained there")
        yield


def _train_to_the_end(request: _Request, recipe: Preset, task: Task) -> _Ending:
    """Go on from the newest checkpoint, until the last step or a stop."""
    trainee = request.trainee
    folder = request.folder
    identity = _call_identity(request) | _data_identity(task)
    folder.expect(identity)
    progress, optimizer_state = resume(task, folder, fresh=not request.weights, own_task=trainee.has_own_task)
    order = _order_of(request, task, progress.step)
    validate = _checked_validation(request, task, order)
    record = identity | values_of(recipe)
    _begin(request, task, progress, record)
    if _is_finished(task, progress):
        return _Ending(progress, loss=None, stop_signal=0)

    # Lightning takes seconds to import, which a refusal need not wait.
    from statm_models.training.loop import Loop, Plan

    plan = Plan(
        device=request.placement.device,
        workers=request.placement.workers,
        checkpoint_every=request.checkpoint_every,
        loggers=request.observers.loggers,
        callbacks=request.observers.callbacks,
        hyperparameters=record,
        must_repeat=trainee.model is None and not trainee.has_own_task,
        own_task=trainee.has_own_task,
    )
    loop = Loop(task, order, plan, folder, progress, optimizer_state, validate)
    del optimizer_state  # the loop frees it once the optimizer has its copy
    loop.run()
    return _Ending(loop.progress, loop.loss, int(loop.stop_signal))


def _order_of(request: _Request, task: Task, first_step: int) -> Order:
    has_dataset = any(isinstance(data, UserDataset) for data in (request.context.data, request.held_out))
    return Order(
        examples=task.examples,
        seed=task.settings.seed,
        batch_size=task.settings.batch_size,
        first_step=first_step,
        accumulate=request.accumulate,
        rank=request.placement.rank,
        ranks=request.placement.ranks,
        seeds_global_streams=has_dataset or request.trainee.has_own_task,
    )


def _checked_validation(request: _Request, task: Task, order: Order) -> Validate | None:
    """How the run validates, if it does. A mistake in that, or in the callbacks that wait for it, raises here."""
    family = request.trainee.family
    validate = validation_of(task, family, request.held_out, order, request.placement.workers)
    task.validates = validate is not None
    if request.observers.callbacks:
        from statm_models.training.callbacks import expect_callbacks

        expect_callbacks(request.observers.callbacks, validates=task.validates)
    is_familys_own = validate == task.validate and not has_own_validate(task, family)
    if request.stored is None and validate is not None and not is_familys_own:
        _rehearse(validate, task)
    return validate


def _begin(request: _Request, task: Task, progress: Progress, record: dict[str, object]) -> None:
    """Record a new or lengthened run, make up for a result that a kill left unwritten, and say where it starts."""
    folder = request.folder
    needs_record = request.stored is None or is_lengthened(task, folder, request.stored, progress)
    if request.placement.rank != 0:
        return
    if needs_record:
        folder.record(record | {"overrides": sorted(request.overrides)})
    if progress.step:
        folder.update_result(task, progress)
    _announce(request.trainee.name, task, progress)


def _outcome(request: _Request, task: Task, ending: _Ending) -> Run:
    """What `train` returns. The user's model gets the weights of the result."""
    folder = request.folder
    progress = ending.progress
    stop_signal = 0 if _is_finished(task, progress) else ending.stop_signal
    # A run that a callback stopped has a result too.
    has_result = not stop_signal and folder.result.exists()
    if has_result and request.trainee.model is not None and task.validates:
        task.model.load_state_dict(read_checkpoint(folder.result).weights)
    checkpoint = folder.result if has_result else folder.checkpoint(progress.step)
    return Run(folder.path, checkpoint, progress.step, task.steps, ending.loss, stop_signal)


def _as_list(one_or_more: Any) -> list:
    if isinstance(one_or_more, list | tuple):
        return list(one_or_more)
    return [] if one_or_more is None else [one_or_more]


def _source(data: Data | None) -> str | UserDataset:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else UserDataset(data)


def _rehearse(validate: Validate, task: Task) -> None:
    """Validate once before the run is recorded, so that a mistake in how it validates costs no training."""
    device = task.context.device
    if torch.distributed.is_torchelastic_launched():  # the ranks are not connected yet
        return
    with evaluating(task.model.to(device), device, task.settings.precision):
        log.info(f"the validation score before training is {checked_score(validate(device, 0), 0):.4g}")


def _call_identity(request: _Request) -> dict[str, object]:
    """The entries of `run.json` by which a resumed run knows its model, task, starting weights and held-out data."""
    held_out: str | None
    match request.held_out:
        case UserDataset() as dataset:
            held_out = f"{dataset} ({dataset.content})"
        case str(path):
            held_out = Path(path).name  # so that it may move
        case None:
            held_out = None
    return request.trainee.identity | {"weights": request.weights, "validation_data": held_out}


def _data_identity(task: Task) -> dict[str, object]:
    """The entries of `run.json` by which a resumed run knows its data."""
    if not hasattr(task, "examples"):
        raise TypeError(f"{type(task).__name__} sets no examples, so data must be a Dataset")
    examples = task.examples
    digest = hashlib.sha256(examples.fingerprint.encode(errors="replace")).hexdigest()[:12]
    identity: dict[str, object] = {"data": f"{examples.description} ({digest})"}
    if not task.context.resumes_v0_1:
        identity["content"] = examples.content
    return identity


def _is_finished(task: Task, progress: Progress) -> bool:
    return progress.step == task.steps and not progress.awaits_validation


def _announce(preset: str, task: Task, progress: Progress) -> None:
    start = "resuming at" if progress.step else "from"
    if _is_finished(task, progress):
        start = "finished at"
    log.info(f"{preset} on {task.examples.description}: {start} step {progress.step:,} of {task.steps:,}")
