"""`evaluate`: any family's scores, for one checkpoint or as a mean over several."""

import inspect
import math
import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import nn

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.commands.load import checkpoint_in, load
from statm_models.commands.rebuild import unwrapped
from statm_models.registry import family_of
from statm_models.util.devices import device_named, inference
from statm_models.util.files import errors_named, expect_free
from statm_models.util.prefetch import default_workers
from statm_models.util.validation import validated

Source = str | os.PathLike[str] | nn.Module


@dataclass(frozen=True)
class Session:
    """What every family's `evaluate` is given, beside the model and its own options."""

    data: str
    device: torch.device
    batch_size: int | None
    workers: int


class Scores(NamedTuple):
    counts: dict[str, int]
    metrics: dict[str, float | None]  # None where the data leaves one undefined
    protocol: dict[str, Any]
    details: Mapping[str, Any] = {}


def defined_mean(scores: Iterable[float]) -> float | None:
    defined = [score for score in scores if not math.isnan(score)]
    return statistics.fmean(defined) if defined else None


def evaluate(
    checkpoints: Source | Sequence[Source],
    data: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    device: str | None = None,
    precision: str = "float32",
    batch_size: int | None = None,
    workers: int | None = None,
    plot: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score every video of a split. The result holds the counts, the metrics and the "protocol".

    For several checkpoints each metric is their mean, and "standard_error" and "each" are added.

    Args:
        checkpoints: what `load` takes, or a model, which is moved to the device; or a list of them.
        overrides: for `load`, such as a test-time `capacity`.
        plot: a new .png, .pdf or .svg file, for a dynamics model's scores by step.
        options: those of the model's family, such as `split`, `frames` and `skip_first`.
    """
    sources = [checkpoints] if isinstance(checkpoints, str | os.PathLike | nn.Module) else list(checkpoints)
    expect_positive(checkpoints=len(sources), batch_size=1 if batch_size is None else batch_size)
    expect_choice("workers", workers or 0, range(1025))
    target = device_named(device)
    session = Session(os.fspath(data), target, batch_size, default_workers(target) if workers is None else workers)
    # All are opened before any is scored, so that a wrong one does not cost the others' time.
    models = [_model(source, overrides or {}) for source in sources]
    if any(model.config != models[0].config for model in models):
        raise ValueError("the checkpoints are of different models, so their mean means nothing; evaluate each alone")
    score = family_of(models[0].config).evaluate
    known = list(inspect.signature(score).parameters)[2:]
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"{unknown[0]} does not apply to this model, whose options are {', '.join(known)}")
    types = get_type_hints(score)
    for name, value in options.items():
        with errors_named(name):
            options[name] = validated(types.get(name, object), value)
    if "submission" in options and len(models) > 1:
        raise ValueError("a submission holds the answers of one checkpoint")
    if plot is not None:
        from statm_models.util.plots import plot_by_step

        if "horizon" not in known:
            raise ValueError("plot does not apply to this model, which has no scores by step")
        expect_choice("the plot's suffix", Path(plot).suffix.lower(), (".png", ".pdf", ".svg"))
        expect_free(Path(plot))
    results = []
    for model in models:
        training = model.training
        with inference(target, precision):
            results.append(score(model.to(target).eval(), session, **options))
        model.train(training)
    if plot is not None:
        plot_by_step([result.details["by_step"] for result in results], Path(plot))
    first = results[0]
    protocol = {"protocol": first.protocol | {"precision": precision}}
    if len(results) == 1:
        return first.counts | first.metrics | dict(first.details) | protocol
    values = {name: [result.metrics[name] for result in results] for name, x in first.metrics.items() if x is not None}
    errors = {name: statistics.stdev(each) / len(each) ** 0.5 for name, each in values.items()}
    each = [{"checkpoint": _name(source)} | result.metrics for source, result in zip(sources, results, strict=True)]
    means = first.metrics | {name: statistics.fmean(each) for name, each in values.items()}
    return first.counts | means | {"standard_error": errors, "each": each} | protocol


def _model(source: Source, overrides: Mapping[str, Any]) -> Any:
    if not isinstance(source, nn.Module):
        return load(source, **overrides)
    if overrides:
        raise ValueError("overrides apply to checkpoints; give them to create() or load() for a model")
    model = unwrapped(source)
    family_of(getattr(model, "config", None))
    return model


def _name(source: Source) -> str | None:
    return None if isinstance(source, nn.Module) else str(checkpoint_in(Path(source)))
