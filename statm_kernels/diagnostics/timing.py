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
# A longer call goes through more than a cache holds.
_CACHED_SECONDS = 0.02


class Timing(NamedTuple):
    seconds: float  # per call; the median over rounds
    spread: float  # the interquartile range, as a share of that


def time_interleaved(
    calls: Mapping[str, Call], device: torch.device, *, graphs: Collection[str] = (), seconds: float = 0.05
) -> dict[str, Timing]:
    """Wall time of each call, run back to back for about `seconds` in all.

    For the calls named in `graphs`, a turn replays a CUDA graph of many calls, which leaves the time on the device.
    """
    turn_seconds = min(_LONGEST_TURN_SECONDS, seconds / _MIN_ROUNDS)
    turns = {name: _turn(call, device, name in graphs, turn_seconds) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + _PATIENCE * seconds * len(calls)
    for done in range(round(seconds / turn_seconds)):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, (call, repeats, calls_each) in turns.items():
            if done and samples[name][-1] < _CACHED_SECONDS:
                call()  # or the forms that share their data would warm the cache for each other, and not for the rest
            samples[name].append(_clock(call, repeats, device) / calls_each)
    quartiles = {name: statistics.quantiles(found, n=4) for name, found in samples.items()}
    return {name: Timing(middle, (high - low) / middle) for name, (low, middle, high) in quartiles.items()}


def _turn(call: Call, device: torch.device, graphs: bool, seconds: float) -> tuple[Call, int, int]:
    """What a turn runs, how often, and how many calls that holds."""
    call()  # compiles, if it must
    calls_each = 1
    if graphs:
        calls_each = min(10, _repeats(call, device, seconds))
        call = _captured(call, calls_each)
    return call, _repeats(call, device, seconds), calls_each


def _repeats(call: Call, device: torch.device, seconds: float) -> int:
    once = _clock(call, 1, device)
    return math.ceil(seconds / (once if once > seconds else _clock(call, 5, device)))


def _captured(call: Call, times: int) -> Call:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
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
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats
