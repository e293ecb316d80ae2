"""Times other launch settings of the Triton kernels on this GPU: `python -m bench.tilings`.

One setting has to serve every batch and length, so each is scored by its geometric mean over them, relative to the
fastest setting for each. The setting in use is listed first.
"""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from bench.suites.time_space import BATCHES, HEAD_DIMS, MEMORIES, SLOTS
from statm_kernels import STATM
from statm_kernels.diagnostics.rivals import Workload
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.layers.statm_fusion import unmodified_weights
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
HEADS = 4
DIM = 128

Tiling = triton_settings.Tiling | block.RolloutTiling | slot.Tiling
Resources = dict[str, int]


class Prepared(NamedTuple):
    """A kernel at one size, with tensors to run it on. `make_launch` asks the module for its tiling when called."""

    make_launch: Callable[[], Launch]
    tensors: list[Tensor | None]


class Family(NamedTuple):
    """A kernel whose tiling can be chosen."""

    kinds: Sequence[tuple]  # what a choice may depend on
    sizes: Sequence[tuple]  # what it may not
    module: ModuleType
    chooser: str  # the function in `module` that chooses
    candidates: Callable[..., Sequence[Tiling]]  # of a kind
    prepare: Callable[..., Prepared]  # from a kind, a size and a device


def _time_space_candidates(backward: bool, dtype: torch.dtype, head_dim: int, slots: int) -> Sequence[Tiling]:
    if backward:
        chunks = [chunk for chunk in (16, 32, 64) if head_dim / 4 < chunk < 2 * head_dim]
        tilings = [
            triton_settings.Tiling(rows=rows, depth=4, warps=warps, chunk=chunk)
            for rows, warps, chunk in product((2, 4, 8), (2, 4), chunks)
        ]
    else:
        tilings = [
            triton_settings.Tiling(rows=rows, depth=depth, warps=1, stream_space=True)
            for rows, depth in product((1, 2, 4), (4, 6, 8))
        ]
        if slots > 16:
            tilings += [
                triton_settings.Tiling(rows=8, depth=depth, warps=warps) for warps, depth in product((2, 4), (4, 8))
            ]

    def splits(tiling: triton_settings.Tiling) -> float:
        return triton_settings.WARP_LOAD_BYTES * tiling.warps / (tiling.rows * padded(head_dim) * dtype.itemsize)

    return [tiling for tiling in tilings if 1 <= splits(tiling) <= 8]


def _prepare_time_space(
    backward: bool, dtype: torch.dtype, head_dim: int, slots: int, batch: int, length: int, device: torch.device
) -> Prepared:
    drawn = Workload(batch, slots, length, HEADS, head_dim, str(dtype).removeprefix("torch.")).inputs(device)
    inputs = Inputs(*drawn)._replace(counts=torch.full((batch,), length, device=device))
    out = torch.randn_like(inputs.query)
    saved = torch.zeros(2 * out.numel(), device=device)
    grads = [torch.empty_like(x) for x in drawn] if backward else []

    def make_launch() -> Launch:
        kernels = Kernels(inputs, Options(), training=backward)
        return kernels.backward_launch or kernels.forward_launch

    return Prepared(make_launch, [*inputs, out, out, saved, *grads])


def _rollout_candidates(dtype: torch.dtype, slots: int, qkv_dim: int, hidden: int) -> Sequence[Tiling]:
    return [
        block.RolloutTiling(inner=row_bytes // dtype.itemsize, stages=stages, warps=warps, depth=depth)
        for row_bytes, stages in ((128, 4), (256, 2), (256, 3), (256, 4))
        for warps, depth in ((8, 4), (8, 8), (16, 4), (4, 8))
    ]


def _prepare_rollout(
    dtype: torch.dtype, slots: int, qkv_dim: int, hidden: int, batch: int, length: int, device: torch.device
) -> Prepared:
    problem = Problem(
        batch=batch,
        slots=slots,
        dim=DIM,
        heads=HEADS,
        head_dim=qkv_dim // HEADS,
        hidden=hidden,
        pre_norm=False,
        single_residual=False,
        eps=1e-6,
        masked=False,
        device=device,
        slot_dtype=dtype,
        weight_dtype=dtype,
        dtype=dtype,
        out_dtype=dtype,
    )
    unmodified = unmodified_weights(STATM(qkv_dim=qkv_dim, mlp_dim=hidden).to(device, dtype))
    assert unmodified is not None
    weights, _ = unmodified
    randn = partial(torch.randn, dtype=dtype, device=device)
    keys, values = randn(2, *problem.ring(length))
    scratch = randn(batch, block.scratch_size(problem))
    clip, out = randn(2, batch, slots, DIM)
    counts = torch.full((batch,), length, device=device)
    slot_mask = None

    def make_launch() -> Launch:
        return block.Rollout(problem, clip_strides=(slots * DIM, 0, DIM), frames=1, steps=1, length=length).launch

    return Prepared(make_launch, [keys, values, scratch, clip, out, counts, slot_mask, *weights])


def _slot_candidates(backward: bool, dtype: torch.dtype, width: int, slots: int) -> Sequence[Tiling]:
    if width == 32:
        chunks = [32]
    elif dtype == torch.float32:
        chunks = [32, 64]
    else:
        chunks = [64] if width == 64 else [64, 128]
    shapes = [(16, 1), (16, 2), (16, 4), (16, 8), (32, 2), (32, 4), (64, 4)]
    tilings = [slot.Tiling(tile, warps, stages=1, chunk=chunk) for tile, warps in shapes for chunk in chunks]
    if width <= 64:
        pipelined = [(32, 2), (64, 4)]
        tilings += [slot.Tiling(tile, warps, stages=3, chunk=chunk) for tile, warps in pipelined for chunk in chunks]
    return tilings


def _prepare_slot_attention(
    backward: bool, dtype: torch.dtype, width: int, slots: int, batch: int, positions: int, device: torch.device
) -> Prepared:
    randn = partial(torch.randn, dtype=dtype, device=device)
    q = randn(batch, slots, width)
    k = randn(batch, positions, width)
    inputs = slot_arguments.Inputs(q, k, v=None, norm_weight=randn(width), norm_bias=randn(width), slot_mask=None)
    partial_sums = torch.ones(64 * batch, slots + 2, width + 1, device=device)  # enough for any tiling

    def make_launch() -> Launch:
        kernels = slot.Kernels(inputs, slot_arguments.Options(), training=True)
        return kernels.backward_launch if backward else kernels.forward_launch

    masks = grad_masks = grad_v = None
    if not backward:
        return Prepared(make_launch, [*inputs, masks, partial_sums])
    grad_output = torch.randn_like(q)
    grad_k = torch.empty_like(k)
    saved = partial_sums.clone()
    return Prepared(make_launch, [*inputs, grad_output, grad_masks, grad_k, grad_v, saved, partial_sums])


FAMILIES = {
    "time_space": Family(
        kinds=list(product((False, True), DTYPES, HEAD_DIMS, SLOTS)),
        sizes=list(product(BATCHES, MEMORIES)),
        module=triton_settings,
        chooser="choose_tiling",
        candidates=_time_space_candidates,
        prepare=_prepare_time_space,
    ),
    "rollout": Family(
        kinds=[(dtype, *sizes) for dtype in DTYPES for sizes in ((11, 128, 256), (24, 256, 1024))],
        sizes=list(product(BATCHES, (6, 24))),
        module=block,
        chooser="choose_rollout_tiling",
        candidates=_rollout_candidates,
        prepare=_prepare_rollout,
    ),
    "slot_attention": Family(
        kinds=list(product((False, True), DTYPES, (32, 64, 192), (11, 24))),
        sizes=[(1, 4096), (32, 256), (32, 4096), (256, 1369)],
        module=slot,
        chooser="choose_tiling",
        candidates=_slot_candidates,
        prepare=_prepare_slot_attention,
    ),
}


def _launch_with(family: Family, prepared: Prepared, tiling: Tiling | None) -> Launch:
    """None stands for the tiling in use."""
    if tiling is None:
        return prepared.make_launch()
    with mock.patch.object(family.module, family.chooser, return_value=tiling):
        return prepared.make_launch()


def compile_one(name: str, kind: tuple, tiling: Tiling | None, target: GPUTarget) -> Resources:
    """Compile a tiling into Triton's cache, which needs no GPU, and return what the binary uses."""
    family = FAMILIES[name]
    any_size = (2, 64)
    prepared = family.prepare(*kind, *any_size, torch.device("cpu"))
    return _launch_with(family, prepared, tiling).variant().resources(target)


def _microseconds(family: Family, kind: tuple, size: tuple, tilings: Sequence[Tiling | None]) -> list[float]:
    prepared = family.prepare(*kind, *size, GPU)
    calls = {str(tiling): partial(_launch_with(family, prepared, tiling), prepared.tensors) for tiling in tilings}
    timings = time_interleaved(calls, GPU, graphs=calls.keys(), seconds=0.002)
    return [round(timing.seconds * 1e6, 1) for timing in timings.values()]


def _compare(name: str, kind: tuple, resources: dict[Tiling | None, Resources], out: Path | None) -> None:
    """Time the tilings of one kind at every size, and print the best."""
    family = FAMILIES[name]
    tilings = list(resources)
    by_size = [_microseconds(family, kind, size, tilings) for size in family.sizes]
    scores = [geometric_mean(times[index] / min(times) for times in by_size) for index in range(len(tilings))]
    best = tilings[scores.index(min(scores))]
    print(name, *kind, f"in use: {scores[0]:.2f}; best: {min(scores):.2f}, {best}", flush=True)
    if out is not None:
        by_tiling = zip(*by_size, strict=True)
        rows = list(zip(tilings, resources.values(), scores, by_tiling, strict=True))
        with out.open("a") as file:
            print(json.dumps({"kernel": name, "kind": list(map(str, kind)), "rows": rows}), file=file)


def main() -> None:
    """Compile all candidates in parallel, and then time those that fit this GPU."""
    parser = argparse.ArgumentParser(prog="python -m bench.tilings", description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--out", type=Path, help="a file to which every time measured is appended")
    arguments = parser.parse_args()
    target = driver.active.get_current_target()
    shared_memory = driver.active.utils.get_device_properties(torch.cuda.current_device())["max_shared_mem"]

    jobs: dict[tuple[str, tuple], dict[Tiling | None, Future[Resources]]] = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name in arguments.kernels:
            for kind in FAMILIES[name].kinds:
                tilings = [None, *FAMILIES[name].candidates(*kind)]
                jobs[name, kind] = {tiling: pool.submit(compile_one, name, kind, tiling, target) for tiling in tilings}
    for (name, kind), by_tiling in jobs.items():
        compiled = {tiling: job.result() for tiling, job in by_tiling.items() if not job.exception()}
        fitting = {tiling: used for tiling, used in compiled.items() if used["shared"] <= shared_memory}
        _compare(name, kind, fitting, arguments.out)


if __name__ == "__main__":
    main()
