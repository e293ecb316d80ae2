"""`evaluate`: any family's scores, for one checkpoint or as means over the seeds of each variant."""

import inspect
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from torch import nn

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.commands.load import load_model
from statm_models.commands.overrides import Overrides
from statm_models.commands.rebuild import unwrapped
from statm_models.commands.variants import Source, variants_of
from statm_models.registry import family_of
from statm_models.storage.checkpoint_folder import checkpoint_in
from statm_models.storage.config import config_of
from statm_models.training.scoring import Scores, Session
from statm_models.util.devices import device_named, evaluating
from statm_models.util.files import errors_named, expect_free
from statm_models.util.prefetch import default_workers
from statm_models.util.validation import validated


def evaluate(
    checkpoints: Source | Sequence[Source],
    data: str | os.PathLike[str],
    *,
    overrides: Overrides | None = None,
    device: str | None = None,
    precision: str = "float32",
    batch_size: int | None = None,
    workers: int | None = None,
    plot: str | os.PathLike[str] | None = None,
    **options: object,
) -> dict[str, Any]:
    """Score every video of a split. The result holds the counts, the metrics and the "protocol".

    For several checkpoints each metric is their mean, and "standard_error" and "each" are added. If they are of
    several variants, which differ in more than their seed, the result is {"variants": {label: such a result}}.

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
    workers = default_workers(target) if workers is None else workers
    session = Session(os.fspath(data), target, batch_size, workers, load_model)

    # All are opened before any is scored, so that a wrong one does not cost the others' time.
    models = [_model(source, overrides or {}) for source in sources]
    scorers = [family_of(config_of(model)).evaluate for model in models]
    checked_options = [_validated_options(score, options) for score in scorers]
    variants = variants_of(sources, models)
    if "submission" in options and len(models) > 1:
        raise ValueError("a submission holds the answers of one checkpoint")
    if plot is not None:
        from statm_models.util.plots import plot_by_step

        if "horizon" not in _option_names(scorers[0]):
            raise ValueError("plot does not apply to this model, which has no scores by step")
        if len(variants) > 1:
            raise ValueError(f"a plot shows one variant, and these checkpoints are of {len(variants)}")
        expect_choice("the plot's suffix", Path(plot).suffix.lower(), (".png", ".pdf", ".svg"))
        expect_free(Path(plot))

    results = []
    for model, score, its_options in zip(models, scorers, checked_options, strict=True):
        with evaluating(model.to(target), target, precision):
            results.append(score(model, session, **its_options))
    if plot is not None:
        plot_by_step([result.details["by_step"] for result in results], Path(plot))

    summaries = {
        label: _summary([sources[index] for index in indices], [results[index] for index in indices], precision)
        for label, indices in variants.items()
    }
    return {"variants": summaries} if len(summaries) > 1 else summaries.popitem()[1]


def _summary(sources: Sequence[Source], results: Sequence[Scores], precision: str) -> dict[str, Any]:
    """Of one variant."""
    first = results[0]
    scores = {**first.metrics, **first.details} if len(results) == 1 else _averaged(sources, results)
    return {**first.counts, **scores, "protocol": first.protocol | {"precision": precision}}


def expect_family_options(names: Iterable[str]) -> None:
    """Raise if one of these names, which a user gave for a family's options, is an argument of `evaluate` itself."""
    for name in names:
        if name in inspect.signature(evaluate).parameters:
            raise ValueError(f"{name} is not an option of a family's evaluation; see --help")


def _option_names(score: Callable[..., Scores]) -> list[str]:
    _model, _session, *options = inspect.signature(score).parameters
    return options


def _validated_options(score: Callable[..., Scores], options: Mapping[str, object]) -> dict[str, object]:
    """Checked against the keywords of a family's `evaluate`, and converted to their annotated types."""
    known = _option_names(score)
    if unknown := [name for name in options if name not in known]:
        raise ValueError(f"{unknown[0]} does not apply to this model, whose options are {', '.join(known)}")
    types = get_type_hints(score)
    checked = {}
    for name, value in options.items():
        with errors_named(name):
            checked[name] = validated(types.get(name, object), value)
    return checked


def _averaged(sources: Sequence[Source], results: Sequence[Scores]) -> dict[str, object]:
    """Each metric's mean over the checkpoints, its standard error, and each checkpoint's own."""
    means: dict[str, float | None] = {}
    standard_errors = {}
    for name in results[0].metrics:
        values = [value for result in results if (value := result.metrics[name]) is not None]
        if len(values) < len(results):
            means[name] = None
            continue
        means[name] = statistics.fmean(values)
        standard_errors[name] = statistics.stdev(values) / len(values) ** 0.5
    each = [{"checkpoint": _name(source), **result.metrics} for source, result in zip(sources, results, strict=True)]
    return {**means, "standard_error": standard_errors, "each": each}


def _model(source: Source, overrides: Overrides) -> nn.Module:
    if not isinstance(source, nn.Module):
        return load_model(source, overrides)
    if overrides:
        raise ValueError("overrides apply to checkpoints; give them to create() or load() for a model")
    model = unwrapped(source)
    family_of(config_of(model))  # refuses a model that is not ours
    return model


def _name(source: Source) -> str | None:
    return None if isinstance(source, nn.Module) else str(checkpoint_in(Path(source)))
