"""Times rival implementations fairly: in one run, taking turns."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch

Call = Callable[[], object]
_MIN_ROUNDS = 5
# Calls that outlast a turn get fewer rounds, once they have taken this many times as long as was planned.
_PATIENCE = 20
_LONGEST_TURN_SECONDS = 0.004
# A longer call goes through more data than a cache holds, so warming it is no use.
_CACHED_SECONDS = 0.02
# A CPU's last cache takes about ten calls to settle on new data.
_WARM_UPS = {"cpu": 10, "cuda": 1}


class Timing(NamedTuple):
    """How long one call takes."""

    seconds: float  # the median over rounds
    spread: float  # the interquartile range, as a share of that


class _Turn(NamedTuple):
    """One implementation's share of a round."""

    run: Call
    repeats: int
    calls_per_run: int  # more than one where `run` replays a CUDA graph


def time_interleaved(
    calls: Mapping[str, Call], device: torch.device, *, graphs: Collection[str] = (), seconds: float = 0.05
) -> dict[str, Timing]:
    """The wall time of each of `calls`, by its name. In every round, each runs back to back for a short turn.

    Args:
        graphs: the names whose turn replays a CUDA graph of many calls, which leaves only the time on the device.
        seconds: about how long each runs in all.
    """
    turn_seconds = min(_LONGEST_TURN_SECONDS, seconds / _MIN_ROUNDS)
    turns = {name: _plan_turn(call, device, name in graphs, turn_seconds) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _PATIENCE * seconds * len(calls)
    for rounds_done in range(round(seconds / turn_seconds)):
        if rounds_done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, turn in turns.items():
            # Warm the cache, or only the implementations that share their data would find it warm.
            affordable = int(_CACHED_SECONDS / samples[name][-1]) if rounds_done else 0
            for _ in range(min(_WARM_UPS[device.type], affordable)):
                turn.run()
            samples[name].append(_clock(turn.run, turn.repeats, device) / turn.calls_per_run)
    return {name: _summary(times) for name, times in samples.items()}


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4)
    return Timing(seconds=median, spread=(high - low) / median)


def _plan_turn(call: Call, device: torch.device, as_graph: bool, seconds: float) -> _Turn:
    call()  # compiles, if it must
    calls_per_run = 1
    if as_graph:
        calls_per_run = min(10, _repeats(call, device, seconds))
        call = captured(call, calls_per_run)
    return _Turn(call, _repeats(call, device, seconds), calls_per_run)


def _repeats(call: Call, device: torch.device, seconds: float) -> int:
    """How many calls fill `seconds`."""
    each = _clock(call, 1, device)
    if each <= seconds:
        each = _clock(call, 5, device)
    return math.ceil(seconds / each)


def captured(call: Call, times: int) -> Call:
    """A replay of a CUDA graph that holds `times` calls."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # libraries set up a workspace for each stream
        graph.capture_begin()
        try:
            for _ in range(times):
                call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph.replay


def _clock(call: Call, repeats: int, device: torch.device) -> float:
    """The mean seconds of a call."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats
