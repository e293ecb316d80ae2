"""Groups checkpoints into the variants of an experiment: runs that differ only in their seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from torch import nn

from statm_models.commands.recipe import stored_recipe, values_of
from statm_models.registry import preset_named
from statm_models.storage.checkpoint import read_checkpoint
from statm_models.storage.checkpoint_folder import RESULT_NAME, checkpoint_in
from statm_models.storage.config import config_of
from statm_models.util.files import json_of

Source = str | os.PathLike[str] | nn.Module
Record = dict[str, object]
# What `run.json` records beside the preset's fields that make a variant. Older runs lack some.
_IDENTITY = ("preset", "data", "validation_data", "own_model", "own_task")
# These may differ between seeds. They tell runs apart that share a seed, in this order.
_TIE_BREAKERS = ("weights", "content", "checkpoint")


class _Run(NamedTuple):
    settings: Record
    seed: object
    tie_breakers: Record


def variants_of(sources: Sequence[Source], models: Sequence[nn.Module]) -> dict[str, list[int]]:
    """The indices of each variant's checkpoints, by a label that says how it differs from the others."""
    if len(sources) == 1:
        return {"": [0]}
    files = [checkpoint_in(Path(source)) for source in sources if not isinstance(source, nn.Module)]
    resolved = [file.resolve() for file in files]
    if twice := [file for file in files if resolved.count(file.resolve()) > 1]:
        raise ValueError(f"{twice[0]}: is given twice, and would count as two seeds")
    configs: list[Record] = [{"model": type(model).__name__, **asdict(config_of(model))} for model in models]
    runs = [run for file in files if (run := _run_of(file)) is not None]
    # Training settings tell variants apart only if those of every checkpoint are known.
    if len(runs) < len(sources):
        return _grouped(configs)

    # The run's values count, since an override at test time would hide how it was trained.
    records = [config | run.settings for config, run in zip(configs, runs, strict=True)]
    for name in _TIE_BREAKERS:
        for members in _grouped(records).values():
            shares_seed = len({runs[index].seed for index in members}) < len(members)
            if shares_seed and len({runs[index].tie_breakers[name] for index in members}) > 1:
                for index in members:
                    records[index][name] = runs[index].tie_breakers[name]
    return _grouped(records)


def _grouped(records: Sequence[Record]) -> dict[str, list[int]]:
    # Through JSON, where a tuple equals a list.
    texts = [{name: json.dumps(x, ensure_ascii=False) for name, x in record.items()} for record in records]
    names = dict.fromkeys(name for text in texts for name in text)
    differing = [name for name in names if len({text[name] for text in texts if name in text}) > 1]
    groups: dict[str, list[int]] = {}
    for index, text in enumerate(texts):
        groups.setdefault(_label(text, differing, texts), []).append(index)
    return groups


def _run_of(file: Path) -> _Run | None:
    """None unless the checkpoint lies in a run's folder."""
    record = file.parent / "run.json"
    if file.suffix != ".safetensors" or not record.exists():
        return None
    with json_of(record, "is damaged ({})") as content:
        stored = dict(content)
        if stored["preset"] is None:
            return None
        settings = values_of(stored_recipe(preset_named(stored["preset"]), stored))
    seed = settings.pop("seed")
    settings |= {name: stored.get(name) for name in _IDENTITY}
    settings |= {"fine_tuned": bool(stored.get("weights")), "step": _step_of(file, settings["steps"])}
    return _Run(settings, seed, {name: stored.get(name) for name in _TIE_BREAKERS} | {"checkpoint": str(file)})


def _step_of(file: Path, steps: object) -> int | str:
    """The step of a checkpoint's weights, or "final" for the last or the best of a run of so many steps."""
    progress = read_checkpoint(file).header.progress
    if progress is None or progress.step == steps:
        return "final"
    # A run that goes by epochs records no number of steps.
    return "final" if file.name == RESULT_NAME and (progress.scores or steps is None) else progress.step


def _label(text: Mapping[str, str], differing: Sequence[str], texts: Sequence[Mapping[str, str]]) -> str:
    """The preset if that differs, and then the settings that differ among the runs of that preset."""
    parts = []
    peers = texts
    for name in ("preset", "model"):
        if name in differing:
            peers = [other for other in peers if other[name] == text[name]]
            parts.append(text[name].strip('"'))
            break
    for name in differing:
        if name in text and any(other.get(name, text[name]) != text[name] for other in peers):
            parts.append(f"{name}=" + text[name].strip('"'))
    return ", ".join(parts)
