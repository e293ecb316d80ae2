"""`train`: start a run, or resume it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.commands.load import load_model
from statm_models.commands.overrides import Overrides, expect_known, with_keywords
from statm_models.commands.recipe import new_recipe, values_of
from statm_models.commands.starting_point import is_lengthened, recipe_to_resume, resume, starting_point, take_weights
from statm_models.commands.trainee import trainee_of
from statm_models.commands.validation import validation_of
from statm_models.data.user_dataset import UserDataset
from statm_models.storage.checkpoint import Progress, read_checkpoint
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder
from statm_models.training.task import Task, TaskContext, Validate
from statm_models.util.devices import device_named, evaluating, seeded
from statm_models.util.prefetch import default_workers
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
    expect_choice("workers", workers or 0, range(1025))
    loggers = _as_list(logger)
    if loggers:
        from statm_models.training.loggers import expect_loggers

        expect_loggers(loggers)
    rank, ranks, local_ranks = _ranks()
    target = device_named(device)
    if target.type == "cuda" and ranks > 1:
        target = device_named(f"cuda:{os.environ['LOCAL_RANK']}")
    workers = default_workers(target, local_ranks) if workers is None else workers

    folder = RunFolder(Path(out or Path("runs", trainee.name)))
    stored = folder.stored()
    # Only version 0.1 recorded no digest of the data's content.
    resumes_v0_1 = stored is not None and "content" not in stored
    source = _source(data)
    held_out = None if validation_data is None else _source(validation_data)
    context = TaskContext(
        trainee.stored_family(), source, Path(cache or folder.cache), target, load_model, resumes_v0_1
    )
    identity = trainee.identity | {"weights": weights and os.fspath(weights)}
    identity["validation_data"] = held_out and Path(str(held_out)).name  # so that it may move
    start = None
    if stored is None:
        start = starting_point(weights, trainee, overrides) if weights else None
        recipe = new_recipe(trainee.preset, trainee.task, context, overrides, start and start.config)
    else:
        folder.expect(identity, stored)
        recipe = recipe_to_resume(folder, stored, trainee, context, overrides)
    settings = recipe.settings
    if settings.batch_size % (ranks * accumulate):
        raise ValueError(f"batch_size {settings.batch_size} does not divide among {ranks} ranks x {accumulate} parts")

    with seeded(settings.seed, target):
        trained = trainee.built(recipe.config)
        if start is not None:
            take_weights(trained, start.weights, weights)
            del start
        if not trained.training:
            trained.train()
        with folder.locked() if rank == 0 else nullcontext():
            if folder.stored() != stored:
                raise FileExistsError(f"{folder.path}: another process has just trained there")
            job = trainee.task(trained, settings, context)
            identity |= _data_identity(job)
            folder.expect(identity)
            progress, optimizer_state = resume(job, folder, fresh=not weights, own_task=task is not None)
            runs_users_code = task is not None or UserDataset in (type(source), type(held_out))
            order = Order(job.examples, settings.seed, settings.batch_size, progress.step, accumulate, rank, ranks)
            order = replace(order, seeds_global_streams=runs_users_code)
            validate = validation_of(job, trainee.family, held_out, order, workers)
            job.validates = validate is not None
            if stored is None and validate not in (None, job.validate):
                _rehearse(validate, job)
            lengthens = stored is not None and is_lengthened(job, folder, stored, progress)
            record = identity | values_of(recipe)
            if rank == 0:
                if stored is None or lengthens:
                    folder.record(record | {"overrides": sorted(overrides)})
                if progress.step:
                    folder.update_result(job, progress)
                _announce(trainee.name, job, progress)

            loss = None
            stop_signal = 0
            if not _is_finished(job, progress):
                # Lightning takes seconds to import, which a refusal need not wait.
                from statm_models.training.loop import Loop, Plan

                is_ours = model is None and task is None
                plan = Plan(target, workers, checkpoint_every, loggers, _as_list(callbacks), record, is_ours)
                loop = Loop(job, order, plan, folder, progress, optimizer_state, validate)
                del optimizer_state
                loop.run()
                progress, loss, stop_signal = loop.progress, loop.loss, int(loop.stop_signal)

    if _is_finished(job, progress):
        stop_signal = 0
    # A callback may stop a run early, as EarlyStopping does. Its best model is then its result.
    has_result = _is_finished(job, progress) or (not stop_signal and bool(progress.scores))
    if has_result and model is not None and job.validates:
        trained.load_state_dict(read_checkpoint(folder.result).weights)
    checkpoint = folder.result if has_result else folder.checkpoint(progress.step)
    return Run(folder.path, checkpoint, progress.step, job.steps, loss, stop_signal)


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
        log.info(f"the validation score before training is {validate(device, 0):.4g}")


class _Ranks(NamedTuple):
    rank: int  # this process's
    ranks: int
    local_ranks: int  # on this node


def _ranks() -> _Ranks:
    if not torch.distributed.is_torchelastic_launched():
        return _Ranks(rank=0, ranks=1, local_ranks=1)
    return _Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]))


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
