"""`train`: start a run, or resume it."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.commands.load import load_kind, load_model
from statm_models.commands.overrides import Overrides, expect_known, with_keywords
from statm_models.commands.recipe import new_recipe, resumed_recipe, stored_recipe, values_of
from statm_models.families.record import Family, Preset
from statm_models.registry import family_of, preset_named
from statm_models.storage.checkpoint import Progress, read_checkpoint
from statm_models.storage.config import config_of
from statm_models.storage.state_dicts import expect_fit
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder
from statm_models.training.task import Task, TaskContext
from statm_models.util.devices import device_named, seeded
from statm_models.util.files import errors_named
from statm_models.util.prefetch import default_workers
from statm_models.util.progress import log


@dataclass(frozen=True)
class Run:
    """How a call of `train` ended."""

    folder: Path
    checkpoint: Path  # the result of a finished run; otherwise the newest
    step: int
    steps: int
    loss: float | None  # of the last step that this call took
    stop_signal: int  # that ended it early, or 0


def train(
    preset: str,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    device: str | None = None,
    accumulate: int = 1,
    workers: int | None = None,
    checkpoint_every: int = 1000,
    cache: str | os.PathLike[str] | None = None,
    overrides: Overrides | None = None,
    **keywords: object,
) -> Run:
    """Train a preset in the folder `out`, `runs/PRESET` by default. The same call again resumes it.

    Under torchrun, each process makes this call. SIGTERM and Ctrl-C save a checkpoint, and then it returns.

    Args:
        weights: a checkpoint to start from. Its config takes the place of the preset's.
        accumulate: the parts that each rank's share of a batch is split into.
        workers: loader processes for each rank.
        cache: a folder for decoded videos and detector features, which runs can share; `out/cache` by default.
        overrides: fields of the preset's config and training settings.
        keywords: more overrides, so that `steps=2` is short for `overrides={"steps": 2}`.
    """
    overrides = with_keywords(overrides, keywords)
    default = preset_named(preset)
    family = family_of(default.config)
    expect_known(preset, overrides, default.config, default.settings)
    expect_positive(accumulate=accumulate, checkpoint_every=checkpoint_every)
    expect_choice("workers", workers or 0, range(1025))
    rank, ranks, local_ranks = _ranks()
    target = device_named(device)
    if target.type == "cuda" and ranks > 1:
        target = device_named(f"cuda:{os.environ['LOCAL_RANK']}")

    folder = RunFolder(Path(out or Path("runs", preset)))
    stored = folder.stored()
    # Only version 0.1 recorded no digest of the data's content.
    resumes_v0_1 = stored is not None and "content" not in stored
    context = TaskContext(family.name, os.fspath(data), Path(cache or folder.cache), target, load_model, resumes_v0_1)
    identity: dict[str, object] = {"preset": preset, "weights": weights and os.fspath(weights)}
    trained = None
    if stored is None:
        trained = _starting_model(weights, family, overrides) if weights else None
        recipe = new_recipe(default, context, overrides, None if trained is None else config_of(trained))
    else:
        folder.expect(identity, stored)
        recipe = _recipe_to_resume(folder, stored, default, context, overrides)
    settings = recipe.settings
    if settings.batch_size % (ranks * accumulate):
        raise ValueError(f"batch_size {settings.batch_size} does not divide among {ranks} ranks x {accumulate} parts")

    with seeded(settings.seed, target):
        model = family.model(recipe.config)
        if trained is not None:
            _take_weights(model, trained.state_dict(), weights)
            del trained
        with folder.locked() if rank == 0 else nullcontext():
            if folder.stored() != stored:
                raise FileExistsError(f"{folder.path}: another process has just trained there")
            task = family.task(model, settings, context)
            identity |= _data_identity(task)
            folder.expect(identity)
            progress, optimizer_state = _resume(task, folder, fresh=not weights)
            if rank == 0:
                if stored is None:
                    folder.record(identity | values_of(recipe) | {"overrides": sorted(overrides)})
                if progress.step:
                    folder.update_result(task, progress)
                _announce(preset, task, progress)
            if _is_finished(task, progress):
                return Run(folder.path, folder.result, task.steps, task.steps, loss=None, stop_signal=0)

            from statm_models.training.loop import Loop, Plan  # Lightning takes seconds, which a refusal need not wait

            order = Order(task.examples, settings.seed, settings.batch_size, progress.step, accumulate, rank, ranks)
            plan = Plan(target, default_workers(target, local_ranks) if workers is None else workers, checkpoint_every)
            loop = Loop(task, order, plan, folder, progress, optimizer_state)
            del optimizer_state
            loop.run()
    step = loop.progress.step
    if _is_finished(task, loop.progress):
        return Run(folder.path, folder.result, step, task.steps, loop.loss, stop_signal=0)
    return Run(folder.path, folder.checkpoint(step), step, task.steps, loop.loss, int(loop.stop_signal))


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


def _starting_model(weights: str | os.PathLike[str], family: Family, overrides: Overrides) -> nn.Module:
    config_fields = {field.name for field in fields(family.config)}
    return load_kind(weights, family.model, {name: value for name, value in overrides.items() if name in config_fields})


def _recipe_to_resume(
    folder: RunFolder, stored: Mapping[str, Any], preset: Preset, context: TaskContext, overrides: Overrides
) -> Preset:
    with errors_named(folder.path / "run.json", "is damaged ({})"):
        recipe = stored_recipe(preset, stored)
        first_overrides = list(map(str, stored.get("overrides", [])))
    folder.expect(values_of(resumed_recipe(preset, context, overrides, recipe, first_overrides)), values_of(recipe))
    return recipe


def _resume(task: Task, folder: RunFolder, fresh: bool) -> tuple[Progress, dict[str, Tensor]]:
    """Load the newest checkpoint, if there is one. Gives its progress and its optimizer's state."""
    if not (files := folder.checkpoints()):
        # Its checkpoints may have been deleted for their size. Training it again would replace the result.
        if folder.result.exists():
            raise FileExistsError(f"{folder.path}: holds a trained model and no checkpoint; choose another output")
        if fresh:
            task.initialize()
        return Progress(), {}
    checkpoint = read_checkpoint(files[-1])
    if checkpoint.header.progress is None or not checkpoint.optimizer:
        raise ValueError(f"{files[-1]}: holds no optimizer state, so the run cannot go on from it")
    _take_weights(task.model, checkpoint.weights, files[-1])
    return checkpoint.header.progress, checkpoint.optimizer


def _take_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    try:
        expect_fit(model, weights)
    except ValueError as error:
        raise ValueError(f"{source}: is a checkpoint of another model; {error}") from None
    model.load_state_dict(weights)
