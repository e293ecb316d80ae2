"""Times the launch table's alternatives on the GPU at hand, and writes a table of the fastest."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from statm_kernels.diagnostics.timing import Call, captured, time_interleaved
from statm_kernels.diagnostics.tune_workloads import WORKLOADS
from statm_kernels.runtime import tuning
from statm_kernels.runtime.backend import FallbackWarning
from statm_kernels.runtime.precision import float32_math
from statm_kernels.runtime.tuning import Question, Settings

PRECISIONS = {"bfloat16": torch.bfloat16, "tf32": torch.float32, "float32": torch.float32}
# An alternative has to beat the default by more than the noise of timing.
_LEAST_GAIN = 1.03
# It is timed as a CUDA graph, and must not pay for that gain with more launches, which an eager caller waits for.
_MOST_EAGER_LOSS = 1.1
_CALLS_PER_GRAPH = 5


class Verdict(NamedTuple):
    """The fastest settings for one question."""

    question: Question
    settings: Settings
    speedup: float  # over the default, of the whole calls that ask the question


class _Trial(NamedTuple):
    settings: Settings
    replays: list[Call]  # a CUDA graph of each call
    eager_seconds: float  # the geometric mean over the calls


def tune(
    out: Path, workloads: Sequence[str], precisions: Sequence[str], slots: Sequence[int], batches: Sequence[int]
) -> Iterator[Verdict]:
    """Yield each verdict once it is in the table at `out`, so an interruption loses at most one.

    Args:
        workloads: keys of `WORKLOADS`.
        precisions: keys of `PRECISIONS`. Where two share a row of the table, the first decides it.
        slots, batches: one setting has to serve several of these, so it is scored by its geometric mean over them.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    decided: set[Question] = set()
    for workload in workloads:
        for precision in precisions:
            with float32_math(tf32=precision == "tf32"):
                calls = [call for batch in batches for call in WORKLOADS[workload](PRECISIONS[precision], slots, batch)]
                for question, askers in _calls_by_question(calls).items():
                    if question not in decided and len(tuning.alternatives(question)) > 1:
                        decided.add(question)
                        verdict = _race(question, askers)
                        tuning.update_table(out, question, verdict.settings)
                        yield verdict


def _calls_by_question(calls: Sequence[Call]) -> dict[Question, list[Call]]:
    askers: dict[Question, list[Call]] = {}
    for call in calls:
        with tuning.forcing({}) as asked:
            call()
        for question in asked:
            askers.setdefault(question, []).append(call)
    return askers


def _race(question: Question, calls: Sequence[Call]) -> Verdict:
    default, *others = tuning.alternatives(question)
    trials = [_trial(question, default, calls)]
    for settings in others:
        try:
            with warnings.catch_warnings(action="error", category=FallbackWarning):
                trial = _trial(question, settings, calls)
        except Exception as error:  # such as too much shared memory for this GPU, or a kernel that fails its check
            warnings.warn(f"{question.name} cannot run with {dict(settings)}: {error}", stacklevel=2)
            continue
        if trial.eager_seconds <= _MOST_EAGER_LOSS * trials[0].eager_seconds:
            trials.append(trial)

    by_call = [_seconds([trial.replays[index] for trial in trials]) for index in range(len(calls))]
    seconds = [geometric_mean(of_trial) for of_trial in zip(*by_call, strict=True)]
    fastest = seconds.index(min(seconds))
    speedup = seconds[0] / seconds[fastest]
    if speedup < _LEAST_GAIN:
        return Verdict(question, default, speedup=1.0)
    return Verdict(question, trials[fastest].settings, speedup)


def _trial(question: Question, settings: Settings, calls: Sequence[Call]) -> _Trial:
    with tuning.forcing({question: settings}):
        eager_seconds = geometric_mean(_seconds(calls))
        return _Trial(settings, [captured(call, _CALLS_PER_GRAPH) for call in calls], eager_seconds)


def _seconds(calls: Sequence[Call]) -> list[float]:
    timings = time_interleaved({str(index): call for index, call in enumerate(calls)}, torch.device("cuda"))
    return [timing.seconds for timing in timings.values()]
