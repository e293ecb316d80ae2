"""A run's folder: what run it is, its checkpoints and its result."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from statm_models.storage.checkpoint import Progress, write_checkpoint
from statm_models.storage.checkpoint_folder import RESULT_NAME, by_number
from statm_models.training.task import Task
from statm_models.util.files import LOCK_NAME, PARTIAL_SUFFIX, atomic, json_of, locked

FORMAT_VERSION = 1
# The newest may hold the weights that make the next loss non-finite.
_KEPT_CHECKPOINTS = 2
# Ends the name of an optimizer's state that is a Python number.
_NUMBER = ":number"


class RunFolder:
    """The folder at `path`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.result = path / RESULT_NAME
        self.cache = path / "cache"
        self.curves = path / "tensorboard"
        self._record = path / "run.json"
        self._lock = path / LOCK_NAME

    def stored(self) -> dict[str, Any] | None:
        """Its `run.json`, or None if the folder is free, as it is if a run ended before its first checkpoint."""
        entries = set(self.path.iterdir()) if self.path.exists() else set()
        if self._record not in entries:
            if any(entry.suffix != PARTIAL_SUFFIX for entry in entries - {self.cache, self._lock}):
                raise FileExistsError(f"{self.path}: is not empty, and is not a run's folder; choose another output")
            return None
        with json_of(self._record, "is damaged ({})") as content:
            stored = dict(content)
        self.expect({"format_version": FORMAT_VERSION}, stored)
        return stored if self.checkpoints() or self.result.exists() else None

    def expect(self, identity: Mapping[str, object], stored: Mapping[str, object] | None = None) -> None:
        """Raise unless the folder is free, or its run agrees with `identity`. `stored` stands in for its `run.json`."""
        stored = self.stored() if stored is None else stored
        if stored is None:
            return
        # Through JSON, where a tuple equals a list.
        held, asked = json.loads(json.dumps([stored, identity]))
        for name, value in asked.items():
            if held.get(name) != value:
                raise FileExistsError(
                    f"{self.path}: holds another run, whose {name} is {held.get(name)!r} and not {value!r}; "
                    "choose another output, or repeat that run's command to resume it"
                )

    def locked(self) -> AbstractContextManager:
        """A context in which no other process trains here."""
        return locked(self.path, "training")

    def record(self, identity: Mapping[str, object]) -> None:
        """Write `run.json`."""
        with atomic(self._record) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **identity}, indent=1))

    def checkpoints(self) -> list[Path]:
        """The checkpoints that it holds, oldest first."""
        return by_number(self.path.glob("checkpoint-*.safetensors"))

    def checkpoint(self, step: int) -> Path:
        """The path of that step's checkpoint."""
        return self.path / f"checkpoint-{step:07}.safetensors"

    def save(self, task: Task, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
        """Write a checkpoint to resume from, and delete the old ones."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in task.model.named_parameters()}
        optimizer_state = {}
        for parameter, state in optimizer.state.items():
            for key, value in state.items():
                name = f"{names[parameter]}/{key}"
                if isinstance(value, Tensor):
                    optimizer_state[name] = value
                elif isinstance(value, int | float):
                    optimizer_state[name + _NUMBER] = torch.from_numpy(np.array(value))
                elif value is not None:
                    raise TypeError(f"the optimizer keeps a {type(value).__name__} as {key}, which cannot be saved")
        file = self.checkpoint(progress.step)
        write_checkpoint(task.model, file, family=task.context.family, progress=progress, optimizer=optimizer_state)
        for old in self.checkpoints()[:-_KEPT_CHECKPOINTS]:
            old.unlink()

    def update_result(self, task: Task, progress: Progress) -> None:
        """Write the model if it is the best or, without validation, the last. A resumed run asks again."""
        if progress.awaits_validation:
            return
        if task.validates:
            is_result = task.validates_at(progress.step) and progress.scores[-1] == max(progress.scores)
        else:
            is_result = progress.step == task.steps
        if is_result:
            self.write_result(task, progress)

    def write_result(self, task: Task, progress: Progress) -> None:
        """Write the model as it is now, without the optimizer's state."""
        write_checkpoint(task.model, self.result, family=task.context.family, progress=progress)


def restore_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Load the state that `RunFolder.save` wrote, which is by "parameter name/state name"."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    indices = {names[parameter]: index for index, parameter in enumerate(parameters)}
    stored = optimizer.state_dict()
    for path, x in saved.items():
        name, _, key = path.rpartition("/")
        value = x.item() if key.endswith(_NUMBER) else x.clone()
        stored["state"].setdefault(indices[name], {})[key.removesuffix(_NUMBER)] = value
    optimizer.load_state_dict(stored)
