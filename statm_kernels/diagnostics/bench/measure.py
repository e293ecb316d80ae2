"""Measures one case, in the process that compiled it."""

import gc
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from statm_kernels.diagnostics.bench.rows import Row
from statm_kernels.diagnostics.bench.suite import Case, Contest, ContestBuilder
from statm_kernels.diagnostics.machine import cache_bytes, copy_of, peak_bytes
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.runtime import compat
from statm_kernels.runtime.precision import float32_math

# Building a compiled model again takes seconds, so a process keeps warm contests in up to so much of a GPU's memory.
_KEPT_BYTES = 2 << 30
_COPY = "a copy"
_COPIED_BYTES = 1 << 29
_kept: dict[tuple[Path, str], Contest] = {}


class Job(NamedTuple):
    """One case of a suite."""

    contest: ContestBuilder  # workers import it by its name
    case: Case
    path: Path  # of the suite's results


def tensor_dtype(dtype: str) -> str:
    """The dtype of a case's tensors."""
    return "float32" if dtype == "tf32" else dtype


def configure_process(device: torch.device, compiled: bool) -> None:
    """Prepare this process for `warm_up` and `measure`."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each measurement of memory
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # CUDA graphs are captured on the current GPU
    if compiled:
        # One thread, since the workers already fill the cores.
        compat.configure_compiler(recompile_limit=10_000, compile_threads=1)


def warm_up(job: Job, device: torch.device, compiled: bool) -> None:
    """Call each form once, which compiles it."""
    with _contest_of(job, device, compiled) as contest:
        for call in contest.calls.values():
            call()
        torch.get_device_module(device).synchronize(device)
        if device.type == "cuda" and torch.cuda.memory_allocated(device) <= _KEPT_BYTES:
            _kept[_key(job)] = contest
        del contest, call
    _free_memory()


def measure(job: Job, device: torch.device, compiled: bool) -> Row:
    """The time and the peak memory of each form."""
    with _contest_of(job, device, compiled) as contest:
        row = _measure(contest, device)
        del contest
    _free_memory()
    return row


def _key(job: Job) -> tuple[Path, str]:
    return job.path, json.dumps(job.case)


@contextmanager
def _contest_of(job: Job, device: torch.device, compiled: bool) -> Iterator[Contest]:
    """A context in the case's precision."""
    dtype = job.case["dtype"]
    try:
        with float32_math(tf32=dtype == "tf32"):
            if _key(job) in _kept:
                yield _kept.pop(_key(job))
            else:
                yield job.contest(job.case | {"dtype": tensor_dtype(dtype)}, device, compiled)
    except Exception as error:  # the compiler's errors do not all survive pickling
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


def _free_memory() -> None:
    gc.collect(1)
    torch.cuda.empty_cache()


def _measure(contest: Contest, device: torch.device) -> Row:
    row = Row(
        necessary_bytes=contest.necessary_bytes,
        resident_bytes=contest.resident_bytes,
        flops=contest.flops,
        shown=contest.shown,
        ungraphed=contest.ungraphed,
        microseconds={},
        spread={},
    )
    on_gpu = device.type == "cuda"
    calls = dict(contest.calls)
    # Other programs share a CPU's memory, so its bandwidth changes by the minute. A copy then takes turns too.
    if not on_gpu and contest.resident_bytes > (cache_bytes(device) or math.inf):
        calls[_COPY] = copy_of(device, _COPIED_BYTES)
    for mode in ("eager", "graph") if on_gpu else ("eager",):
        graphed = contest.calls.keys() - contest.ungraphed if mode == "graph" else ()
        gc.collect()  # compiling leaves autograd graphs in cycles, whose stream would spoil a capture
        timings = time_interleaved(calls, device, graphs=graphed, seconds=0.02 if on_gpu else 0.08)
        if _COPY in timings:
            row["copy_bytes_per_second"] = 2 * _COPIED_BYTES / timings.pop(_COPY).seconds
        row["microseconds"][mode] = {form: round(timing.seconds * 1e6, 2) for form, timing in timings.items()}
        row["spread"][mode] = round(timings["ours"].spread, 3)
    row["peak_bytes"] = {form: peak_bytes(call, device) for form, call in contest.calls.items()}
    return row
