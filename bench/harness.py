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
from typing import Any

import torch

from bench.suite import Case, Size
from bench.suites import SUITES
from statm_kernels.diagnostics.machine import copy_bandwidth, environment, matmul_rate, peak_bytes
from statm_kernels.diagnostics.timing import time_interleaved

Row = dict[str, Any]
_BYTES_PER_WORKER = 5 << 30
_CPU_WORKERS = 2  # the largest case needs 8 GB in each


def read_rows(path: Path) -> list[Row]:
    # A last line with no newline was cut short by a kill.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def run(
    name: str, device: torch.device, size: Size, path: Path, *, compiled: bool = True, seconds: float = float("inf")
) -> list[Row]:
    """Measure the cases that `path` lacks, starting none after `seconds`. A failed case's row holds its error."""
    deadline, machine = time.time() + seconds, environment(device)
    rows = [row for row in read_rows(path) if "error" not in row]
    if any((row["machine"], row["compiled"]) != (machine, compiled) for row in rows):
        raise ValueError(f"{path} holds results of another machine, version or set of rivals; choose another folder")
    done = [row["case"] for row in rows]
    todo = [case for case in SUITES[name].cases(device, size) if case not in done]
    common: Row = {"machine": machine, "compiled": compiled, "date": datetime.date.today().isoformat()}
    common["copy_bytes_per_second"] = copy_bandwidth(device, 1 << (20 if size == "toy" else 30))
    dtypes = sorted({case["dtype"] for case in todo})
    common["matmul_flops_per_second"] = {name: matmul_rate(device, name, small=size == "toy") for name in dtypes}
    common["cache_bytes"] = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else None
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.truncate(path.read_bytes().rfind(b"\n") + 1)
        for index, row in enumerate(_results(name, todo, device, compiled, deadline), start=1):
            rows.append(row | common)
            print(json.dumps(rows[-1]), file=file, flush=True)
            print(f"{name} {index}/{len(todo)}", *row["case"].values(), row.get("error", ""), flush=True)
    return rows


def _results(name: str, cases: list[Case], device: torch.device, compiled: bool, deadline: float) -> Iterator[Row]:
    """Compiling the rivals takes far longer than timing them. Workers compile at once, then time one after another."""
    count = min(len(cases), os.cpu_count() or 1, _CPU_WORKERS) if compiled else 1
    if device.type == "cuda":
        torch.cuda.empty_cache()
        count = max(1, min(len(cases), os.cpu_count() or 1, torch.cuda.mem_get_info(device)[0] // _BYTES_PER_WORKER))
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, context, _configure)) for _ in range(count)]
        assigned = [(workers[index % count], case) for index, case in enumerate(cases)]
        if count > 1:
            ready_by = (time.time() + 2 * deadline) / 3  # leaves a third of the time to measure what is ready
            wait([worker.submit(_attempt, name, case, device, compiled, ready_by, False) for worker, case in assigned])
        for worker, case in assigned:
            try:
                yield {"case": case} | worker.submit(_attempt, name, case, device, compiled, deadline, True).result()
            except Exception as error:
                yield {"case": case, "error": f"{type(error).__name__}: {error}"[:500]}


def _configure() -> None:
    import torch._dynamo.config
    import torch._inductor.config

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    torch._inductor.config.compile_threads = 1  # the workers already fill the cores


def _attempt(name: str, case: Case, device: torch.device, compiled: bool, deadline: float, timed: bool) -> Row:
    if time.time() > deadline:
        raise TimeoutError("the time allowed was used up")
    try:
        return _measure(name, case, device, compiled, timed)
    except Exception as error:  # the compiler's errors do not all survive pickling
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
    finally:
        gc.collect(1)
        torch.cuda.empty_cache()


def _measure(name: str, case: Case, device: torch.device, compiled: bool, timed: bool) -> Row:
    contest = SUITES[name].contest(case, device, compiled)
    if not timed:
        for call in contest.calls.values():
            call()
        torch.get_device_module(device).synchronize(device)
        return {}
    row: Row = {key: value for key, value in vars(contest).items() if key != "calls"} | {
        "microseconds": {},
        "spread": {},
    }
    for mode in ("eager", "graph") if device.type == "cuda" else ("eager",):
        timings = time_interleaved(
            contest.calls,
            device,
            graphs=contest.calls.keys() - contest.ungraphed if mode == "graph" else (),
            seconds=0.02 if device.type == "cuda" else 0.08,
        )
        row["microseconds"][mode] = {who: round(timing.seconds * 1e6, 2) for who, timing in timings.items()}
        row["spread"][mode] = round(timings["ours"].spread, 3)
    if contest.tracks_memory:
        row["peak_bytes"] = {who: peak_bytes(call, device) for who, call in contest.calls.items()}
    return row
