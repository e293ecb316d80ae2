"""Times other launch settings of the time-space kernels on this card: `python -m bench.tilings`.

One setting has to serve every batch and memory length, so each is scored by its geometric mean over them, relative to
the fastest setting for each.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from bench.suites.time_space import BATCHES, MEMORIES, SLOTS, WIDTHS
from statm_kernels.diagnostics.rivals import Workload
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.ops.time_space import triton_settings
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_backend import Kernels
from statm_kernels.ops.time_space.triton_settings import Tiling
from statm_kernels.ops.triton_launch import Launch

GPU = torch.device("cuda")


def candidates(workload: Workload) -> list[Tiling]:
    row_bytes = max(16, 1 << (workload.width - 1).bit_length()) * getattr(torch, workload.dtype).itemsize
    if workload.backward:
        chunks = [chunk for chunk in (16, 32, 64) if workload.width / 4 < chunk < 2 * workload.width]
        tilings = [Tiling(rows, 4, warps, False, chunk) for rows, warps, chunk in product((2, 4, 8), (2, 4), chunks)]
    else:
        tilings = [Tiling(rows, depth, 1, True) for rows, depth in product((1, 2, 4), (4, 6, 8, 12))]
        tilings += [Tiling(rows, depth, warps) for (rows, warps), depth in product(((4, 1), (8, 2), (8, 4)), (4, 8))]
    return [tiling for tiling in tilings if 1 <= 512 * tiling.warps / (tiling.rows * row_bytes) <= 8]


def _launch(workload: Workload, inputs: Inputs, tiling: Tiling) -> Launch:
    with mock.patch.object(triton_settings, "choose_tiling", return_value=tiling):
        kernels = Kernels(inputs, Options("cs", None, 0.0, False), workload.backward)
    return kernels.backward_launch or kernels.forward_launch


def _inputs(workload: Workload, device: torch.device) -> Inputs:
    counts = torch.full((workload.batch,), workload.memory, device=device)
    return Inputs(*workload.inputs(device), None, None, counts, None, None)


def _compile(workload: Workload, tiling: Tiling, target: GPUTarget) -> None:
    _launch(workload, _inputs(workload, torch.device("cpu")), tiling).variant().compile(target)


def _time(workload: Workload) -> dict[Tiling, float]:
    inputs = _inputs(workload, GPU)
    out, kept = torch.randn_like(inputs.query), torch.zeros(2 * inputs.query.numel(), device=GPU)
    tensors = [*inputs, out, out, kept, *(torch.empty_like(x) for x in inputs[:6] if workload.backward)]
    calls = {repr(tiling): partial(_launch(workload, inputs, tiling), tensors) for tiling in candidates(workload)}
    timings = time_interleaved(calls, GPU, graphs=True, seconds=0.003)
    return {tiling: timings[repr(tiling)].seconds * 1e6 for tiling in candidates(workload)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tilings", description=__doc__)
    parser.add_argument("--slots", type=int, nargs="+", default=SLOTS)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS)
    parser.add_argument("--out", type=Path, help="a file for every time measured")
    arguments = parser.parse_args()
    kinds = [
        Workload(2, slots, 2, 4, width, dtype, backward=backward)
        for backward, dtype, width, slots in product(
            (False, True), ("bfloat16", "float32"), arguments.widths, arguments.slots
        )
    ]
    target = driver.active.get_current_target()
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_compile, kind, tiling, target) for kind in kinds for tiling in candidates(kind)]:
            job.result()
    for kind in kinds:
        shapes = [replace(kind, batch=batch, memory=memory) for batch, memory in product(BATCHES, MEMORIES)]
        times = [_time(shape) for shape in shapes]
        scores = {tiling: geometric_mean(each[tiling] / min(each.values()) for each in times) for tiling in times[0]}
        best = min(scores, key=scores.__getitem__)
        print(
            kind.dtype,
            f"N={kind.slots} E={kind.width}",
            "backward" if kind.backward else "forward",
            best,
            f"{scores[best]:.2f}",
            *(f"{each[best]:.1f}" for each in times),
            flush=True,
        )
        if arguments.out:
            with arguments.out.open("a") as file:
                for shape, each in zip(shapes, times, strict=True):
                    print(json.dumps({"case": asdict(shape), "microseconds": list(each.items())}), file=file)


if __name__ == "__main__":
    main()
