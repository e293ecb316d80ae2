"""Times other launch settings of the Triton kernels on this card: `python -m bench.tilings`.

One setting has to serve every batch and length, so each is scored by its geometric mean over them, relative to the
fastest setting for each. The setting in use is listed first.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from bench.suites.time_space import BATCHES, MEMORIES, SLOTS, WIDTHS
from statm_kernels import STATM
from statm_kernels.diagnostics.rivals import Workload
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.layers.statm_fusion import stock_weights
from statm_kernels.ops.block import triton_backend as block
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.slot import arguments as slot_arguments
from statm_kernels.ops.slot import triton_backend as slot
from statm_kernels.ops.time_space import triton_settings
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_backend import Kernels
from statm_kernels.runtime.triton_launch import Launch, padded

GPU = torch.device("cuda")
DTYPES = (torch.bfloat16, torch.float32)
Prepared = tuple[Callable[[], Launch], list]


class Family(NamedTuple):
    kinds: Sequence[tuple]  # what a choice may depend on
    sizes: Sequence[tuple]  # what it may not
    chooser: tuple[Any, str]
    candidates: Callable[..., list]
    prepare: Callable[..., Prepared]


def time_space_candidates(backward: bool, dtype: torch.dtype, width: int, slots: int) -> list:
    tiling, row_bytes = triton_settings.Tiling, padded(width) * dtype.itemsize
    if backward:
        chunks = [chunk for chunk in (16, 32, 64) if width / 4 < chunk < 2 * width]
        found = [tiling(rows, 4, warps, False, chunk) for rows, warps, chunk in product((2, 4, 8), (2, 4), chunks)]
    else:
        found = [tiling(rows, depth, 1, True) for rows, depth in product((1, 2, 4), (4, 6, 8))]
        found += [tiling(8, depth, warps) for warps, depth in product((2, 4), (4, 8)) if slots > 16]
    return [each for each in found if 1 <= 512 * each.warps / (each.rows * row_bytes) <= 8]


def time_space(
    backward: bool, dtype: torch.dtype, width: int, slots: int, batch: int, length: int, device: torch.device
) -> Prepared:
    drawn = Workload(batch, slots, length, 4, width, str(dtype).removeprefix("torch.")).inputs(device)
    inputs = Inputs._make([*drawn, None, None, torch.full((batch,), length, device=device), None, None])
    out, kept = torch.randn_like(drawn[0]), torch.zeros(2 * drawn[0].numel(), device=device)

    def launch() -> Launch:
        kernels = Kernels(inputs, Options(), backward)
        return kernels.backward_launch or kernels.forward_launch

    return launch, [*inputs, out, out, kept, *(torch.empty_like(x) for x in drawn if backward)]


def rollout_candidates(dtype: torch.dtype, slots: int, qkv: int, hidden: int) -> list:
    pipelines = [
        (row_bytes // dtype.itemsize, stages) for row_bytes, stages in ((128, 4), (256, 2), (256, 3), (256, 4))
    ]
    return [
        block.RolloutTiling(*pipeline, *rest) for pipeline in pipelines for rest in ((8, 4), (8, 8), (16, 4), (4, 8))
    ]


def rollout(
    dtype: torch.dtype, slots: int, qkv: int, hidden: int, batch: int, length: int, device: torch.device
) -> Prepared:
    problem = Problem(batch, slots, 128, 4, qkv // 4, hidden, False, False, 1e-6, False, device, *[dtype] * 4)
    found = stock_weights(STATM(qkv_dim=qkv, mlp_dim=hidden).to(device, dtype))
    assert found is not None
    shapes = [problem.ring(length), problem.ring(length), problem.ring(6), (batch, slots, 128), (batch, slots, 128)]
    tensors = [
        *(torch.randn(shape, dtype=dtype, device=device) for shape in shapes),
        torch.full((batch,), length, device=device),
    ]
    return lambda: block.Rollout(problem, (slots * 128, 0, 128), 1, 1, length).launch, [*tensors, None, *found[0]]


def slot_candidates(backward: bool, dtype: torch.dtype, width: int, slots: int) -> list:
    chunks = {32: (32,), 64: (32, 64) if dtype == torch.float32 else (64,)}.get(
        width, (32, 64) if dtype == torch.float32 else (64, 128)
    )
    shapes = [
        (16, 1, 1),
        (16, 2, 1),
        (16, 4, 1),
        (16, 8, 1),
        (32, 2, 1),
        (32, 2, 3),
        (32, 4, 1),
        (64, 4, 1),
        (64, 4, 3),
    ]
    return [slot.Tiling(*shape, chunk) for shape, chunk in product(shapes, chunks) if width <= 64 or shape[2] == 1]


def slot_attention(
    backward: bool, dtype: torch.dtype, width: int, slots: int, batch: int, positions: int, device: torch.device
) -> Prepared:
    q, k, gain = (
        torch.randn(shape, dtype=dtype, device=device)
        for shape in ((batch, slots, width), (batch, positions, width), width)
    )
    inputs, scratch = (
        slot_arguments.Inputs(q, k, None, gain, gain, None),
        torch.ones(64 * batch, slots + 2, width + 1, device=device),
    )

    def launch() -> Launch:
        kernels = slot.Kernels(inputs, slot_arguments.Options(), True)
        return kernels.backward_launch if backward else kernels.forward_launch

    return launch, [*inputs, *([q, None, torch.empty_like(k), None, scratch.clone()] if backward else [None]), scratch]


FAMILIES = {
    "time_space": Family(
        list(product((False, True), DTYPES, WIDTHS, SLOTS)),
        list(product(BATCHES, MEMORIES)),
        (triton_settings, "choose_tiling"),
        time_space_candidates,
        time_space,
    ),
    "rollout": Family(
        [(dtype, *sizes) for dtype in DTYPES for sizes in ((11, 128, 256), (24, 256, 1024))],
        list(product(BATCHES, (6, 24))),
        (block, "choose_rollout_tiling"),
        rollout_candidates,
        rollout,
    ),
    "slot_attention": Family(
        list(product((False, True), DTYPES, (32, 64, 192), (11, 24))),
        [(1, 4096), (32, 256), (32, 4096), (256, 1369)],
        (slot, "choose_tiling"),
        slot_candidates,
        slot_attention,
    ),
}


def _launch(family: Family, make: Callable[[], Launch], tiling: Any) -> Launch:
    if tiling is None:
        return make()
    with mock.patch.object(*family.chooser, return_value=tiling):
        return make()


def compile_one(name: str, kind: tuple, tiling: Any, target: GPUTarget) -> dict[str, int]:
    family = FAMILIES[name]
    make, _ = family.prepare(*kind, 2, 64, torch.device("cpu"))
    return _launch(family, make, tiling).variant().resources(target)


def _time(family: Family, kind: tuple, size: tuple, tilings: list) -> list[float]:
    make, tensors = family.prepare(*kind, *size, GPU)
    calls = {str(index): partial(_launch(family, make, tiling), tensors) for index, tiling in enumerate(tilings)}
    return [
        round(timing.seconds * 1e6, 1)
        for timing in time_interleaved(calls, GPU, graphs=calls.keys(), seconds=0.002).values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tilings", description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--out", type=Path, help="a file to which every time measured is appended")
    arguments = parser.parse_args()
    target, room = (
        driver.active.get_current_target(),
        driver.active.utils.get_device_properties(torch.cuda.current_device())["max_shared_mem"],
    )
    kinds = [(name, kind) for name in arguments.kernels for kind in FAMILIES[name].kinds]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            {
                tiling: pool.submit(compile_one, name, kind, tiling, target)
                for tiling in [None, *FAMILIES[name].candidates(*kind)]
            }
            for name, kind in kinds
        ]
    for (name, kind), compiled in zip(kinds, jobs, strict=True):
        tilings = [tiling for tiling, job in compiled.items() if not job.exception() and job.result()["shared"] <= room]
        times = [_time(FAMILIES[name], kind, size, tilings) for size in FAMILIES[name].sizes]
        scores = [geometric_mean(each[index] / min(each) for each in times) for index in range(len(tilings))]
        print(
            name,
            *kind,
            f"in use: {scores[0]:.2f}; best: {min(scores):.2f}, {tilings[scores.index(min(scores))]}",
            flush=True,
        )
        if arguments.out:
            rows = [
                (tiling, compiled[tiling].result(), score, each)
                for tiling, score, each in zip(tilings, scores, zip(*times, strict=True), strict=True)
            ]
            with arguments.out.open("a") as file:
                print(json.dumps({"kernel": name, "kind": list(map(str, kind)), "rows": rows}), file=file)


if __name__ == "__main__":
    main()
