"""Groups checkpoints into the variants of an experiment: runs that differ only in their seed."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from torch import nn

from statm_models.storage.config import config_of
from statm_models.util.files import json_of

Source = str | os.PathLike[str] | nn.Module
# What `run.json` records beside the settings that make a variant. Seeds may start from weights of their own.
_NOT_SETTINGS = ("format_version", "seed", "overrides", "content", "weights")


def variants_of(sources: Sequence[Source], models: Sequence[nn.Module]) -> dict[str, list[int]]:
    """The indices of each variant's checkpoints, by a label that says how it differs from the others."""
    configs = [{"model": type(model).__name__, **asdict(config_of(model))} for model in models]
    runs = list(map(_settings_of_run, sources))
    # Training settings tell variants apart only if those of every checkpoint are known.
    records = [run | config for run, config in zip(runs, configs, strict=True)] if all(runs) else configs
    # Through JSON, where a tuple equals a list.
    texts = [{name: json.dumps(value) for name, value in record.items()} for record in records]
    names = dict.fromkeys(name for text in texts for name in text)
    differing = [name for name in names if len({text[name] for text in texts if name in text}) > 1]
    groups: dict[str, list[int]] = {}
    for index, text in enumerate(texts):
        groups.setdefault(_label(text, differing, texts), []).append(index)
    return groups


def _settings_of_run(source: Source) -> dict[str, object]:
    """Empty unless the checkpoint is, or lies in, a run's folder."""
    if isinstance(source, nn.Module):
        return {}
    path = Path(source)
    record = (path if path.is_dir() else path.parent) / "run.json"
    if not record.exists():
        return {}
    with json_of(record, "is damaged ({})") as content:
        settings = {name: value for name, value in dict(content).items() if name not in _NOT_SETTINGS}
        return settings | {"fine_tuned": bool(content.get("weights"))}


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
