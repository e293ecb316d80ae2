"""Compiles the Triton kernels for a real GPU, with none present, and prints what each binary needs as JSON lines.

It is a script, `python -m tests.kernels.offline_compile CAPABILITY GROUP`, because the other tests switch Triton to
its interpreter.
"""

import json
import sys
from dataclasses import replace
from itertools import product

import torch
from triton.backends.compiler import GPUTarget

from statm_kernels.ops.block import triton_backend as block
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.convolution import triton_backend as bias_relu
from statm_kernels.ops.dynamics_rollout.arguments import LayerOptions
from statm_kernels.ops.dynamics_rollout.composed import Residual
from statm_kernels.ops.dynamics_rollout.fused import FusedRollout
from statm_kernels.ops.dynamics_rollout.sizes import Sizes
from statm_kernels.ops.group_norm import triton_backend as group_norm
from statm_kernels.ops.ragged import arguments as ragged_arguments
from statm_kernels.ops.ragged import triton_backend as ragged
from statm_kernels.ops.readout import triton_backend as readout
from statm_kernels.ops.slot import arguments as slot_arguments
from statm_kernels.ops.slot import triton_backend as slot
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.op import MAX_HEAD_DIM, MAX_SLOTS
from statm_kernels.ops.time_space.triton_backend import Kernels
from statm_kernels.ops.time_space.triton_settings import choose_tiling
from statm_kernels.runtime.fused_op import KERNEL_DTYPES
from statm_kernels.runtime.triton_launch import padded
from tests.support.time_space_cases import SPACE, TIME, Case

EVERY_KEYWORD = Case(counts=(1, 1), heads=4, ages=("age_keys", "age_values"), masked=True, dropout_p=0.1)


def launches(case):
    arguments = case.arguments("cpu")
    arguments["counts"] = arguments.get("count")
    arguments["seed"] = torch.zeros(2, dtype=torch.int64) if case.dropout_p else None
    inputs = Inputs(*map(arguments.get, Inputs._fields))
    kernels = Kernels(inputs, Options(*map(arguments.get, Options._fields[:4])), training=True)
    return [launch for launch in (kernels.forward_launch, kernels.backward_launch, kernels.age_launch) if launch]


def time_space_choices(temporal):
    """Each distinct choice of tiles, at the largest sizes that get it and with every keyword on."""
    largest = {}
    for dtype, slots, width in product(
        (torch.float32, torch.bfloat16), range(1, MAX_SLOTS + 1), range(1, MAX_HEAD_DIM + 1)
    ):
        for backward in (False, True):
            tiling = choose_tiling(slots, width, dtype, temporal == "cs", backward)
            # The backward kernel holds all slots, but of the columns only a chunk; the forward kernel the reverse.
            held = (padded(slots), min(padded(width), tiling.chunk)) if backward else (padded(width),)
            largest[backward, dtype, tiling, *held] = (slots, width)
    for (backward, dtype, *_), (slots, width) in largest.items():
        case = replace(EVERY_KEYWORD, slots=slots, width=width, dtype=dtype, temporal=temporal)
        yield case, launches(case)[backward].variant()


def time_space_forms():
    """What the tiles do not show: the other dtype, branches, keywords, precision and alignments."""
    paper = Case(counts=(1, 1), heads=4, slots=11)
    for case in (
        paper,
        replace(paper, branches=TIME),
        replace(paper, branches=SPACE),
        replace(paper, slots=24, width=48, dtype=torch.float16, separate=True),
        replace(EVERY_KEYWORD, width=18, dtype=torch.float16),
        replace(EVERY_KEYWORD, width=242, slots=15),
        replace(EVERY_KEYWORD, width=1, slots=1, heads=1),
    ):
        yield from ((case, launch.variant()) for launch in launches(case))
    for launch in launches(replace(paper, slots=40)):
        yield "tf32", launch.variant(tf32=True)
    for launch in launches(paper):
        yield "odd offset", launch.variant(alignment=1)


def problem(slots, qkv, hidden, weights, dtype, **changes):
    sizes = Problem(
        batch=2,
        slots=slots,
        dim=128,
        heads=4,
        head_dim=qkv // 4,
        hidden=hidden,
        pre_norm=False,
        single_residual=False,
        eps=1e-6,
        masked=True,
        device=torch.device("cpu"),
        slot_dtype=weights,
        weight_dtype=weights,
        dtype=dtype,
        out_dtype=weights,
    )
    return sizes._replace(**changes)


def inference_launches(p):
    rollout = block.Rollout(p, (0, 0, p.dim), 2, 2, 3)
    return rollout.remember, rollout.first_attention, rollout.mlp


def block_choices():
    fp32, bf16 = torch.float32, torch.bfloat16
    for (slots, qkv, hidden), dtypes in product(
        [(16, 128, 256), (32, 256, 1024)], [(fp32, fp32), (fp32, bf16), (bf16, bf16)]
    ):
        p = problem(slots, qkv, hidden, *dtypes)
        step, norm = block.Step(p, 2, 3), block.Norm(p, 100, True)
        found = [step.forward_launch, step.backward_launch(None), norm.forward, norm.backward]
        found += [launch for pre in (False, True) for launch in inference_launches(p._replace(pre_norm=pre))]
        yield from ((p, launch.variant()) for launch in found)
    for p in (
        problem(5, 72, 37, fp32, fp32, dim=20, single_residual=True),
        problem(3, 256, 64, fp32, fp32, heads=1, head_dim=256),
        problem(16, 256, 1024, fp32, fp32, dim=256, heads=16, head_dim=16),
        problem(16, 256, 1024, bf16, bf16, dim=256),
    ):
        yield from ((p, launch.variant()) for launch in inference_launches(p))
    for paired in (False, True):
        yield "wide", block.Norm(problem(5, 128, 256, fp32, fp32, dim=1024), 100, paired).backward.variant()
    paper = problem(11, 128, 256, fp32, fp32)
    for launch in (block.Norm(paper, 100, True).forward, *inference_launches(paper)):
        yield "tf32", launch.variant(tf32=True)
    frames = torch.empty(2, 24, 4, 32)
    window = Kernels(Inputs(q=frames, k=frames, v=frames), Options(window=6), training=True)
    yield from (("window", launch.variant()) for launch in (window.forward_launch, window.backward_launch))


def slot_variants(dtype, tf32, slots, width, masks, normed=True):
    """The binaries of a training call with a slot mask."""
    q, k, vector = (torch.empty(shape, dtype=dtype) for shape in ((2, slots, width), (2, 64, width), (width,)))
    inputs = slot_arguments.Inputs(q, k, *((None, vector, vector) if normed else (k, None, None)), q[..., 0] > 0)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    kernels = slot.Kernels(inputs, slot_arguments.Options(return_masks=masks), True)
    torch.set_float32_matmul_precision("highest")
    return [launch.variant(tf32) for launch in (*kernels.forward_launches, *kernels.backward_launches)]


def slot_choices():
    """Each distinct choice of tiles, at the largest sizes that get it; then separate values, and an odd width."""
    precisions = [(dtype, False) for dtype in KERNEL_DTYPES] + [(torch.float32, True)]
    largest = {}
    widths = (16, 32, 64, 128, 256, 4096)
    for (dtype, tf32), slots, masks, width in product(precisions, (16, 32, 64), (False, True), widths):
        for variant in slot_variants(dtype, tf32, slots, width, masks):
            s = variant.settings
            if isinstance(s, slot.SpanSettings):
                key = (dtype, tf32, slots, s.tile, s.chunk, s.chunks > 1, s.tile_stages, s.chunk_stages)
            else:
                key = (getattr(s, "columns", None), getattr(s, "backward", None))
            largest[variant.kernel, s.warps, *key] = (dtype, tf32, slots, width, masks), variant
    yield from largest.values()
    for (dtype, tf32), (width, normed) in product(precisions, ((128, False), (130, True))):
        case = (dtype, tf32, 24, width, True, normed)
        yield from ((case, x) for x in slot_variants(*case) if isinstance(x.settings, slot.SpanSettings))


def ragged_choices():
    precisions = [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
    sizes = [*product([2], (18, 64, 242, 1940)), *product([200], (18, 64, 128, 242))]
    for (dtype, tf32), (rows, width) in product(precisions, sizes):
        x, offsets = torch.empty(rows, 8, width, dtype=dtype), torch.empty(2, dtype=torch.int64)
        inputs = ragged_arguments.Inputs(x, x, x, offsets, offsets, offsets)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        kernels = ragged.Kernels(inputs, ragged_arguments.Options(dropout_p=0.1), True)
        torch.set_float32_matmul_precision("highest")
        for launch in (kernels.forward_launch, kernels.delta_launch, kernels.backward_launch):
            yield (dtype, tf32, rows, width), launch.variant(tf32)


def readout_choices():
    fp32 = torch.float32
    for dtype, width, outputs in ((fp32, 64, 4), (torch.bfloat16, 64, 4), (fp32, 128, 16), (torch.float16, 128, 8)):
        shapes = (2, 64, width), (width,), (outputs, width), (outputs,)
        kernels = readout.Kernels(readout.Inputs(*(torch.empty(shape, dtype=dtype) for shape in shapes)), (), True)
        yield from (((dtype, width), launch.variant()) for launch in (kernels.forward_launch, kernels.backward_launch))


def image_choices():
    for dtype in (torch.float32, torch.bfloat16):
        x, vector = torch.empty(2, 8, 8, 64, dtype=dtype), torch.empty(64)
        relu = bias_relu.Kernels(bias_relu.Inputs(x, vector.to(dtype)), (), True)
        found = [relu.forward_launch, relu.backward_launch]
        for residual in (None, x):
            norm = group_norm.Kernels(
                group_norm.Inputs(x, vector, vector, residual), group_norm.Options(32, 1e-6, True), True
            )
            found += [norm.moments_launch, norm.forward_launch, norm.grad_sums_launch, norm.backward_launch]
        yield from ((dtype, launch.variant()) for launch in found)


def dynamics_choices():
    """Each row of the launch table, at the largest sizes that get it."""
    preset = Sizes(2, 6, 7, 128, 256, 1024, 4, 8, 2, 6, has_ages=True, dtype=torch.float32)
    for dtype in (torch.float32, torch.bfloat16):
        for slots, dim in ((10, 256), (64, 256), (32, 512)):
            sizes = preset._replace(slots=slots, dim=dim, dtype=dtype)
            rollout = FusedRollout(sizes, LayerOptions(sizes.heads, 1e-5, 1e-5))
            yield from ((sizes, launch.variant()) for launch in (rollout.attend, rollout.up, rollout.down))
    for dim in (1024, 8192):
        residual = Residual(preset._replace(dim=dim), rows=14, eps=1e-5, dropout_p=0.1)
        yield from ((dim, launch.variant()) for launch in (residual.forward, residual.backward))


GROUPS = {
    "dynamics": dynamics_choices,
    "after a convolution": image_choices,
    "readout": readout_choices,
    "ragged attention": ragged_choices,
    "block": block_choices,
    "slot attention": slot_choices,
    "corresponding slots": lambda: time_space_choices("cs"),
    "all slots": lambda: time_space_choices("as"),
    "forms": time_space_forms,
}


def resources(variant, capability):
    return {"kernel": variant.kernel.__name__} | variant.resources(GPUTarget("cuda", capability, 32))


if __name__ == "__main__":
    for label, variant in GROUPS[sys.argv[2]]():
        print(json.dumps(resources(variant, int(sys.argv[1])) | {"case": str(label)}), flush=True)
