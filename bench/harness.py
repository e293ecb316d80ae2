"""Runs a suite's cases and appends each result to a file, so that a sweep can stop and resume."""

import datetime
import gc
import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import torch

from bench.rows import Row, read_rows
from bench.suite import Case, Contest, Size
from bench.suites import SUITES
from statm_kernels.diagnostics.machine import copy_bandwidth, environment, matmul_rate, peak_bytes
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.runtime import compat
from statm_kernels.runtime.precision import float32_math

_BYTES_PER_WORKER = 5 << 30
_CPU_WORKERS = 2  # the largest case needs 8 GB in each


def run(
    name: str, device: torch.device, size: Size, path: Path, *, compiled: bool = True, seconds: float = float("inf")
) -> list[Row]:
    """Measure the cases that `path` lacks, starting none after `seconds`. A failed case's row holds its error."""
    deadline = time.time() + seconds
    machine = environment(device)
    rows = [row for row in read_rows(path) if "error" not in row]
    if any((row["machine"], row["compiled"]) != (machine, compiled) for row in rows):
        raise ValueError(f"{path} holds results of another machine, version or set of rivals; choose another folder")
    done = [row["case"] for row in rows]
    todo = [case for case in SUITES[name].cases(device, size) if case not in done]
    toy = size == "toy"
    dtypes = sorted({case["dtype"] for case in todo})
    common = Row(
        machine=machine,
        compiled=compiled,
        date=datetime.date.today().isoformat(),
        copy_bytes_per_second=copy_bandwidth(device, 1 << (20 if toy else 30)),
        matmul_flops_per_second={dtype: _matmul_rate(device, dtype, small=toy) for dtype in dtypes},
        cache_bytes=torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else None,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.truncate(path.read_bytes().rfind(b"\n") + 1)  # drops a line that a kill cut short
        for index, row in enumerate(_measure_in_workers(name, todo, device, compiled, deadline), start=1):
            rows.append(row | common)
            print(json.dumps(rows[-1]), file=file, flush=True)
            print(f"{name} {index}/{len(todo)}", *row["case"].values(), row.get("error", ""), flush=True)
    return rows


def _tensor_dtype(dtype: str) -> str:
    return "float32" if dtype == "tf32" else dtype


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


def _measure_in_workers(
    name: str, cases: list[Case], device: torch.device, compiled: bool, deadline: float
) -> Iterator[Row]:
    """Compiling the rivals takes far longer than timing them. Workers compile at once, then time one after another."""
    count = _worker_count(len(cases), device, compiled)
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context, _configure_worker)) for _ in range(count)]
        assigned = [(workers[index % count], case) for index, case in enumerate(cases)]
        if count > 1:
            ready_by = (time.time() + 2 * deadline) / 3  # leaves a third of the time to measure what is ready
            warm_ups = [
                worker.submit(_attempt, name, case, device, compiled, ready_by, timed=False)
                for worker, case in assigned
            ]
            wait(warm_ups)
        for worker, case in assigned:
            try:
                measured = worker.submit(_attempt, name, case, device, compiled, deadline, timed=True).result()
                yield Row(case=case) | measured
            except Exception as error:
                yield Row(case=case, error=f"{type(error).__name__}: {error}"[:500])


def _configure_worker() -> None:
    # One thread, since the workers already fill the cores.
    compat.configure_compiler(recompile_limit=10_000, compile_threads=1)


def _attempt(name: str, case: Case, device: torch.device, compiled: bool, deadline: float, *, timed: bool) -> Row:
    """In a worker: measure the case or, if not `timed`, only warm it up."""
    if time.time() > deadline:
        raise TimeoutError("the time allowed was used up")
    try:
        action = _measure if timed else _warm_up
        with float32_math(tf32=case["dtype"] == "tf32"):
            contest = SUITES[name].contest(case | {"dtype": _tensor_dtype(case["dtype"])}, device, compiled)
            return action(contest, device)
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
        tracks_memory=contest.tracks_memory,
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
    if contest.tracks_memory:
        row["peak_bytes"] = {form: peak_bytes(call, device) for form, call in contest.calls.items()}
    return row
