"""`train`: start a run, or resume it."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.commands.build import expect_fit
from statm_models.commands.load import load_kind
from statm_models.commands.recipe import new_recipe, resumed_recipe, stored_recipe, values_of
from statm_models.presets import Preset, expect_known, preset_named
from statm_models.registry import Family, family_of
from statm_models.storage.checkpoint import Progress, read_checkpoint
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder
from statm_models.training.task import Task
from statm_models.util.devices import device_named, seeded
from statm_models.util.files import errors_named
from statm_models.util.prefetch import default_workers
from statm_models.util.progress import log


@dataclass(frozen=True)
class Run:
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
    **overrides: Any,
) -> Run:
    """Train a preset in the folder `out`, `runs/PRESET` by default. The same call again resumes it.

    Under torchrun, each process makes this call. SIGTERM and Ctrl-C save a checkpoint, and then it returns.

    Args:
        weights: a checkpoint to start from. Its config takes the place of the preset's.
        accumulate: the parts that each rank's share of a batch is split into.
        workers: loader processes for each rank.
        cache: a folder for decoded videos and detector features, which runs can share; `out/cache` by default.
        overrides: fields of the preset's config and training settings.
    """
    chosen, target = preset_named(preset), device_named(device)
    family, data = family_of(chosen.config), os.fspath(data)
    rank, ranks, local_ranks = _ranks()
    expect_known(preset, overrides, *chosen)
    expect_positive(accumulate=accumulate, checkpoint_every=checkpoint_every)
    expect_choice("workers", workers or 0, range(1025))
    folder = RunFolder(Path(out or Path("runs", preset)))
    identity: dict[str, Any] = {"preset": preset, "weights": weights and os.fspath(weights)}
    stored, trained = folder.stored(), None
    if stored is None:
        trained = _starting_model(weights, family, overrides) if weights else None
        recipe = new_recipe(chosen, data, overrides, trained and trained.config)
    else:
        folder.expect(identity, stored)
        recipe = _recipe_to_resume(folder, stored, chosen, data, overrides)
    config, settings = recipe
    if settings.batch_size % (ranks * accumulate):
        raise ValueError(f"batch_size {settings.batch_size} does not divide among {ranks} ranks x {accumulate} parts")
    if target.type == "cuda" and ranks > 1:
        target = device_named(f"cuda:{os.environ['LOCAL_RANK']}")

    # Only the first release recorded no content.
    as_released = stored is not None and "content" not in stored
    with seeded(settings.seed, target):
        model = family.model(config)
        if trained is not None:
            _take_weights(model, trained.state_dict(), weights)
            del trained
        with folder.locked() if rank == 0 else nullcontext():
            if folder.stored() != stored:
                raise FileExistsError(f"{folder.path}: another process has just trained there")
            task: Task = family.task.build(model, settings, data, Path(cache or folder.cache), target, as_released)
            digest = hashlib.sha256(task.examples.fingerprint.encode(errors="replace")).hexdigest()[:12]
            identity["data"] = f"{task.examples.description} ({digest})"
            if not as_released:
                identity["content"] = task.examples.content
            folder.expect(identity)
            progress, moments = _resume(task, folder, fresh=not weights)
            finished = progress.step == task.steps and not progress.awaits_validation
            if rank == 0:
                if stored is None:
                    folder.record(identity | values_of(recipe) | {"overrides": sorted(overrides)})
                if progress.step:
                    folder.update_result(task, progress)
                start = "finished at" if finished else "resuming at" if progress.step else "from"
                log.info(f"{preset} on {task.examples.description}: {start} step {progress.step:,} of {task.steps:,}")
            if finished:
                return Run(folder.path, folder.result, task.steps, task.steps, None, 0)

            from statm_models.training.loop import Loop, Plan  # Lightning takes seconds, which a refusal need not wait

            order = Order(task.examples, settings.seed, settings.batch_size, progress.step, accumulate, rank, ranks)
            plan = Plan(target, default_workers(target, local_ranks) if workers is None else workers, checkpoint_every)
            loop = Loop(task, order, plan, folder, progress, moments)
            del moments
            loop.run()
    step = loop.progress.step
    if step == task.steps and not loop.progress.awaits_validation:
        return Run(folder.path, folder.result, step, step, loop.loss, 0)
    return Run(folder.path, folder.checkpoint(step), step, task.steps, loop.loss, int(loop.stop_signal))


def _ranks() -> tuple[int, int, int]:
    """This process's rank, the number of ranks, and the number on this node."""
    if not torch.distributed.is_torchelastic_launched():
        return 0, 1, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])


def _starting_model(weights: str | os.PathLike[str], family: Family, overrides: Mapping[str, Any]) -> Any:
    of_config = {field.name for field in fields(family.config)}
    return load_kind(weights, family.model, **{name: x for name, x in overrides.items() if name in of_config})


def _recipe_to_resume(
    folder: RunFolder, stored: Mapping[str, Any], preset: Preset, data: str, overrides: Mapping[str, Any]
) -> Preset:
    with errors_named(folder.path / "run.json", "is damaged ({})"):
        recipe = stored_recipe(preset, stored)
        first_given = list(map(str, stored.get("overrides", [])))
    folder.expect(values_of(resumed_recipe(preset, data, overrides, recipe, first_given)), values_of(recipe))
    return recipe


def _resume(task: Task, folder: RunFolder, fresh: bool) -> tuple[Progress, dict[str, torch.Tensor]]:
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


def _take_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor], source: object) -> None:
    try:
        expect_fit(model, weights)
    except ValueError as error:
        raise ValueError(f"{source}: is a checkpoint of another model; {error}") from None
    model.load_state_dict(weights)
