"""Times the launch table's alternatives on the GPU at hand, and writes a table of the fastest."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from statm_kernels.diagnostics.timing import Call, captured, time_interleaved
from statm_kernels.diagnostics.tune_workloads import WORKLOADS, Workloads
from statm_kernels.diagnostics.workers import Workers, gpu_worker_count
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
_SECONDS_PER_CALL = 0.01


class Verdict(NamedTuple):
    """The fastest settings for one question."""

    question: Question
    settings: Settings
    speedup: float  # over the default, of the whole calls that ask the question


class _Group(NamedTuple):
    """The calls of one workload in one precision."""

    workloads: Workloads
    precision: str
    slots: tuple[int, ...]
    batches: tuple[int, ...]

    def in_precision(self) -> AbstractContextManager[None]:
        return float32_math(tf32=self.precision == "tf32")


class _Race(NamedTuple):
    """A question, and the calls that ask it."""

    question: Question
    group: _Group
    indices: list[int]  # among the group's calls

    def calls(self) -> list[Call]:
        return [_calls_of(self.group)[index] for index in self.indices]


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
    groups = [
        _Group(WORKLOADS[workload], precision, tuple(slots), tuple(batches))
        for workload, precision in product(workloads, precisions)
    ]
    # Compiling takes far longer than timing, so workers fill Triton's cache first.
    with Workers(gpu_worker_count(torch.device("cuda")), partial(warnings.simplefilter, "ignore")) as workers:
        workers.warm_up([partial(_compile_defaults, group, batch) for group in groups for batch in batches])
        races = _races(groups)
        alternatives = [
            partial(_compile_alternative, race, settings)
            for race in races
            for settings in tuning.alternatives(race.question)[1:]
        ]
        workers.warm_up(alternatives)
    for race in races:
        with race.group.in_precision():
            verdict = _fastest_settings(race.question, race.calls())
        tuning.update_table(out, race.question, verdict.settings)
        yield verdict


def _races(groups: Sequence[_Group]) -> list[_Race]:
    """Each question that has alternatives, with the calls that ask it in the first group that does."""
    races: dict[Question, _Race] = {}
    for group in groups:
        askers: dict[Question, list[int]] = {}
        with group.in_precision():
            for index, call in enumerate(_calls_of(group)):
                with tuning.forcing({}) as asked:
                    call()
                for question in asked:
                    askers.setdefault(question, []).append(index)
        for question, indices in askers.items():
            races.setdefault(question, _Race(question, group, indices))
    return [race for race in races.values() if len(tuning.alternatives(race.question)) > 1]


@lru_cache(1)
def _calls_of(group: _Group) -> list[Call]:
    dtype = PRECISIONS[group.precision]
    return [call for batch in group.batches for call in group.workloads(dtype, group.slots, batch)]


def _compile_defaults(group: _Group, batch: int) -> None:
    with group.in_precision():
        for call in _calls_of(group._replace(batches=(batch,))):
            call()


def _compile_alternative(race: _Race, settings: Settings) -> None:
    # Its errors are reported when it is timed. Here they would cost the worker.
    with suppress(Exception), race.group.in_precision(), tuning.forcing({race.question: settings}):
        for call in race.calls():
            call()
    torch.cuda.empty_cache()


def _fastest_settings(question: Question, calls: Sequence[Call]) -> Verdict:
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
    named = {str(index): call for index, call in enumerate(calls)}
    timings = time_interleaved(named, torch.device("cuda"), seconds=_SECONDS_PER_CALL)
    return [timing.seconds for timing in timings.values()]
