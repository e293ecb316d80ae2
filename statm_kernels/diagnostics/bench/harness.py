"""Runs the suites' cases and appends each result to its suite's file, so that a sweep can stop and resume."""

import datetime
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import torch

from statm_kernels.diagnostics.bench.measure import Job, configure_process, measure, tensor_dtype, warm_up
from statm_kernels.diagnostics.bench.rows import Row, append_row, read_rows
from statm_kernels.diagnostics.bench.suite import Size
from statm_kernels.diagnostics.machine import cache_bytes, copy_bandwidth, environment, matmul_rate
from statm_kernels.diagnostics.workers import Workers, gpu_worker_count
from statm_kernels.runtime.precision import float32_math

_CPU_WORKERS = 2  # the largest case needs 8 GB in each
_COMPILING_SHARE = 0.6  # of the time allowed; the rest is for measuring what is ready


class Sweep(NamedTuple):
    """What to measure."""

    jobs: list[Job]
    device: torch.device
    compiled: bool  # whether the `torch.compile` rivals run
    seconds: float = math.inf  # no case starts after so long
    size: Size = "full"  # a small sweep also spends less on measuring the machine, and on starting workers


def run(sweep: Sweep) -> Iterator[tuple[Path, list[Row]]]:
    """Measure the cases that the files lack. Yields each file's rows once it has all, failed cases' too."""
    start = time.time()
    machine = environment(sweep.device)
    rows = {path: _rows_to_keep(path, machine, sweep.compiled) for path in dict.fromkeys(j.path for j in sweep.jobs)}
    todo = [job for job in sweep.jobs if all(job.case != row["case"] for row in rows[job.path])]
    if kept := len(sweep.jobs) - len(todo):
        print(f"{kept} of these cases have results already; delete their files to measure them again", file=sys.stderr)
    dtypes = sorted({job.case["dtype"] for job in todo})
    common = Row(
        machine=machine,
        compiled=sweep.compiled,
        date=datetime.date.today().isoformat(),
        copy_bytes_per_second=_copy_bandwidth(sweep.device, sweep.size),
        matmul_flops_per_second={dtype: _matmul_rate(sweep.device, dtype, sweep.size == "toy") for dtype in dtypes},
        cache_bytes=cache_bytes(sweep.device),
    )
    if sweep.seconds < math.inf:
        todo = _suites_in_turn(todo)
    waiting = Counter(job.path for job in todo)
    yield from ((path, rows[path]) for path in rows if not waiting[path])
    for index, (job, row) in enumerate(_measurements(sweep._replace(jobs=todo), start), start=1):
        rows[job.path].append(common | row)
        append_row(job.path, common | row)
        print(f"{index}/{len(todo)} {job.path.stem}", *job.case.values(), row.get("error", ""), file=sys.stderr)
        waiting[job.path] -= 1
        if not waiting[job.path]:
            yield job.path, rows[job.path]


def _rows_to_keep(path: Path, machine: dict[str, str], compiled: bool) -> list[Row]:
    rows = [row for row in read_rows(path) if "error" not in row]
    if any((row["machine"], row["compiled"]) != (machine, compiled) for row in rows):
        raise ValueError(f"{path} holds results of another machine, version or set of rivals; choose another folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # fails now, if it must, and not after the compiling
    return rows


@cache
def _copy_bandwidth(device: torch.device, size: Size) -> float:
    return copy_bandwidth(device, {"toy": 1 << 20, "quick": 1 << 28}.get(size, 1 << 30))


@cache
def _matmul_rate(device: torch.device, dtype: str, small: bool) -> float:
    with float32_math(tf32=dtype == "tf32"):
        return matmul_rate(device, tensor_dtype(dtype), small)


def _measurements(sweep: Sweep, start: float) -> Iterator[tuple[Job, Row]]:
    """Compiling takes far longer than timing. So workers compile at once, and then time one after another."""
    device, compiled = sweep.device, sweep.compiled
    deadline = start + sweep.seconds
    if not sweep.jobs or (sweep.size == "quick" and device.type == "cpu"):
        configure_process(device, compiled)
        yield from ((job, _row_of(job, partial(measure, job, device, compiled), deadline)) for job in sweep.jobs)
        return

    count = min(len(sweep.jobs), _worker_count(device, compiled))
    with Workers(count, partial(configure_process, device, compiled)) as workers:
        worker_of: list[int | None] = [0] * len(sweep.jobs)
        if count > 1:
            print(f"Compiling {len(sweep.jobs)} cases in {count} processes", file=sys.stderr)
            warm_ups = [partial(warm_up, job, device, compiled) for job in sweep.jobs]
            worker_of = workers.warm_up(warm_ups, deadline=start + _COMPILING_SHARE * sweep.seconds)
        for job, worker in zip(sweep.jobs, worker_of, strict=True):
            if worker is None:
                yield job, Row(case=job.case, error="TimeoutError: it had not compiled in the time allowed")
            else:
                measurement = partial(measure, job, device, compiled)
                yield job, _row_of(job, partial(workers.call, worker, measurement), deadline)


def _worker_count(device: torch.device, compiled: bool) -> int:
    if device.type == "cuda":
        return gpu_worker_count(device)
    return _CPU_WORKERS if compiled else 1


def _suites_in_turn(jobs: list[Job]) -> list[Job]:
    """One job from each suite in turn, so that the suites share a limited time."""
    by_suite: dict[Path, list[Job]] = {}
    for job in jobs:
        by_suite.setdefault(job.path, []).append(job)
    return [job for job in chain(*zip_longest(*by_suite.values())) if job is not None]


def _row_of(job: Job, measurement: Callable[[], Row], deadline: float) -> Row:
    try:
        if time.time() > deadline:
            raise TimeoutError("the time allowed was used up")
        return Row(case=job.case) | measurement()
    except Exception as error:
        return Row(case=job.case, error=f"{type(error).__name__}: {error}"[:500])
