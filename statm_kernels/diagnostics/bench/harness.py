"""Runs a suite's cases and appends each result to a file, so that a sweep can stop and resume."""

import datetime
import gc
import json
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from statm_kernels.diagnostics.bench.rows import Row, read_rows
from statm_kernels.diagnostics.bench.suite import Case, Contest, ContestBuilder, Size
from statm_kernels.diagnostics.machine import cache_bytes, copy_bandwidth, environment, matmul_rate, peak_bytes
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.runtime import compat
from statm_kernels.runtime.precision import float32_math

_BYTES_PER_WORKER = 5 << 30
_CPU_WORKERS = 2  # the largest case needs 8 GB in each


class Sweep(NamedTuple):
    """What to measure."""

    contest: ContestBuilder  # workers import it by its name
    cases: list[Case]
    device: torch.device
    compiled: bool  # whether the `torch.compile` rivals run
    seconds: float = math.inf  # no case starts after so long
    size: Size = "full"  # a small sweep also spends less on measuring the machine, and on starting workers


def run(sweep: Sweep, path: Path) -> list[Row]:
    """Measure the cases that `path` lacks. Returns all its rows; a failed case's row holds its error."""
    deadline = time.time() + sweep.seconds
    device = sweep.device
    machine = environment(device)
    rows = [row for row in read_rows(path) if "error" not in row]
    if any((row["machine"], row["compiled"]) != (machine, sweep.compiled) for row in rows):
        raise ValueError(f"{path} holds results of another machine, version or set of rivals; choose another folder")
    done = [row["case"] for row in rows]
    todo = [case for case in sweep.cases if case not in done]
    if kept := len(sweep.cases) - len(todo):
        print(f"{path} already has {kept} of these cases; delete it to measure them again", file=sys.stderr)
    dtypes = sorted({case["dtype"] for case in todo})
    common = Row(
        machine=machine,
        compiled=sweep.compiled,
        date=datetime.date.today().isoformat(),
        copy_bytes_per_second=_copy_bandwidth(device, sweep.size),
        matmul_flops_per_second={dtype: _matmul_rate(device, dtype, sweep.size == "toy") for dtype in dtypes},
        cache_bytes=cache_bytes(device),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.truncate(path.read_bytes().rfind(b"\n") + 1)  # drops a line that a kill cut short
        measure = _measure_here if sweep.size == "quick" and device.type == "cpu" else _measure_in_workers
        for index, row in enumerate(measure(sweep._replace(cases=todo), deadline), start=1):
            rows.append(row | common)
            print(json.dumps(rows[-1]), file=file, flush=True)
            print(f"{path.stem} {index}/{len(todo)}", *row["case"].values(), row.get("error", ""), file=sys.stderr)
    return rows


def _tensor_dtype(dtype: str) -> str:
    return "float32" if dtype == "tf32" else dtype


@cache
def _copy_bandwidth(device: torch.device, size: Size) -> float:
    return copy_bandwidth(device, {"toy": 1 << 20, "quick": 1 << 28}.get(size, 1 << 30))


@cache
def _matmul_rate(device: torch.device, dtype: str, small: bool) -> float:
    with float32_math(tf32=dtype == "tf32"):
        return matmul_rate(device, _tensor_dtype(dtype), small)


def _worker_count(cases: int, device: torch.device, compiled: bool) -> int:
    """As many as the cores and the memory allow."""
    most = min(cases, os.cpu_count() or 1)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return max(1, min(most, free_bytes // _BYTES_PER_WORKER))
    return min(most, _CPU_WORKERS) if compiled else 1


def _measure_here(sweep: Sweep, deadline: float) -> Iterator[Row]:
    _configure_worker(sweep)
    for case in sweep.cases:
        yield _row_of(case, partial(_attempt, sweep, case, deadline, timed=True))


def _row_of(case: Case, measure: Callable[[], Row]) -> Row:
    try:
        return Row(case=case) | measure()
    except Exception as error:
        return Row(case=case, error=f"{type(error).__name__}: {error}"[:500])


def _measure_in_workers(sweep: Sweep, deadline: float) -> Iterator[Row]:
    """Compiling the rivals takes far longer than timing them. Workers compile at once, then time one after another."""
    count = _worker_count(len(sweep.cases), sweep.device, sweep.compiled)
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, context, _configure_worker, (sweep,))) for _ in range(count)
        ]
        assigned = [(workers[index % count], case) for index, case in enumerate(sweep.cases)]
        if count > 1:
            ready_by = (time.time() + 2 * deadline) / 3  # leaves a third of the time to measure what is ready
            warm_ups = [worker.submit(_attempt, sweep, case, ready_by, timed=False) for worker, case in assigned]
            wait(warm_ups)
        for worker, case in assigned:
            yield _row_of(case, partial(_attempt_in, worker, sweep, case, deadline))


def _attempt_in(worker: ProcessPoolExecutor, sweep: Sweep, case: Case, deadline: float) -> Row:
    return worker.submit(_attempt, sweep, case, deadline, timed=True).result()


def _configure_worker(sweep: Sweep) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each measurement of memory
    if sweep.device.type == "cuda" and sweep.device.index is not None:
        torch.cuda.set_device(sweep.device)  # CUDA graphs are captured on the current GPU
    if sweep.compiled:
        # One thread, since the workers already fill the cores.
        compat.configure_compiler(recompile_limit=10_000, compile_threads=1)


def _attempt(sweep: Sweep, case: Case, deadline: float, *, timed: bool) -> Row:
    """Measure the case or, if not `timed`, only warm it up."""
    if time.time() > deadline:
        raise TimeoutError("the time allowed was used up")
    try:
        action = _measure if timed else _warm_up
        with float32_math(tf32=case["dtype"] == "tf32"):
            contest = sweep.contest(case | {"dtype": _tensor_dtype(case["dtype"])}, sweep.device, sweep.compiled)
            return action(contest, sweep.device)
    except Exception as error:  # the compiler's errors do not all survive pickling
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    finally:
        gc.collect(1)
        torch.cuda.empty_cache()


def _warm_up(contest: Contest, device: torch.device) -> Row:
    for call in contest.calls.values():
        call()
    torch.get_device_module(device).synchronize(device)
    return Row()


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
    for mode in ("eager", "graph") if on_gpu else ("eager",):
        gc.collect()  # compiling leaves autograd graphs in cycles, whose stream would spoil a capture
        graphed = contest.calls.keys() - contest.ungraphed if mode == "graph" else ()
        timings = time_interleaved(contest.calls, device, graphs=graphed, seconds=0.02 if on_gpu else 0.08)
        row["microseconds"][mode] = {form: round(timing.seconds * 1e6, 2) for form, timing in timings.items()}
        row["spread"][mode] = round(timings["ours"].spread, 3)
    row["peak_bytes"] = {form: peak_bytes(call, device) for form, call in contest.calls.items()}
    return row
