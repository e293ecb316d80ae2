"""The compile-time settings of the block's kernels. Their free choices are in `runtime/launch_table/block.toml`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from triton import cdiv

from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_settings import WARP_LOAD_BYTES, Settings, even_depth, settings_for
from statm_kernels.runtime import compat, tuning
from statm_kernels.runtime.triton_launch import padded

BRANCHES = 2  # time and space
_UNIT_STEP = 16  # a part of the MLP starts at a multiple of this, so that its columns of a weight stay aligned
_LOAD_BYTES = 16
_REGISTER_BYTES = 4
_ROW_BYTES = 64  # that a warp loads of a weight's row at once, and so the least that a matmul sums over


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(Settings):
    """An inference kernel's `s`: the attention's settings, and these."""

    dim: int
    padded_dim: int
    qkv_dim: int
    hidden: int
    pre_norm: bool
    single_residual: bool

    # Both kernels of a step must agree on these.
    parts: int  # into which the MLP's hidden units are split
    units: int  # of each part
    scratch_size: int  # elements of scratch memory for each sample

    private_size: int  # of those, for each program
    outputs: int  # columns that a matmul from D gives
    inner: int  # columns that it sums over
    back_inner: int  # columns that a matmul back to D sums over
    per_load: int  # weights in 16 bytes
    per_register: int  # elements of a matmul's operand in 4 bytes
    registers: int = 255  # left to itself, the assembler sometimes spills to get down to 128


class HalfStep(NamedTuple):
    """How one of an inference step's two kernels is launched."""

    settings: InferenceSettings
    groups: int  # programs that share a branch's heads, or the MLP's parts. No binary and no result depends on it


@dataclass(frozen=True)
class NormSettings:
    """The norm kernels' `s`."""

    width: int  # of a row
    padded_width: int
    paired: bool  # there are two branches
    rows: int  # per tile
    warps: int


def attention_settings(problem: Problem, training: bool, backward: bool) -> Settings:
    """The time-space op's settings for the block's attention."""
    # Beyond the query's shape and dtype, the settings only ask which inputs are there.
    present = torch.empty(problem.frame, dtype=problem.dtype, device="meta")
    inputs = Inputs(q_time=present, q=present, counts=present, slot_mask=present if problem.masked else None)
    return settings_for(inputs, Options(separate=True), training, backward)


def norm_settings(problem: Problem, paired: bool, backward: bool) -> NormSettings:
    """For the norms of two branches if `paired`, and otherwise of one."""
    tiling = tuning.lookup("block_norm_backward" if backward else "block_norm_forward", dim=padded(problem.dim))
    return NormSettings(problem.dim, padded(problem.dim), paired, **tiling)


def fuses_inference(problem: Problem) -> bool:
    """Whether the inference kernels should take this problem."""
    return bool(_look_up("block_inference", problem)["fused"])


def plan_step(problem: Problem) -> tuple[HalfStep, HalfStep]:
    """The launches of `attention_kernel` and of `mlp_kernel`: their rows of the table, fitted to the problem."""
    slots, dim, head_dim = problem.slots, problem.dim, problem.head_dim
    tiling = _look_up("block_attention", problem)
    mlp_tiling = _look_up("block_mlp", problem)

    units = _UNIT_STEP * cdiv(problem.hidden, _UNIT_STEP * mlp_tiling["parts"])
    parts = cdiv(problem.hidden, units)
    heads = BRANCHES * problem.heads
    head_memory = slots * (4 * head_dim + (2 if problem.pre_norm else 1) * dim)  # see `HeadMemory`
    part_memory = slots * (dim + units)
    partial_sums = (heads + parts) * slots * dim

    attention = InferenceSettings(
        **vars(_streaming_settings(problem, tiling)),
        dim=dim,
        padded_dim=padded(dim),
        qkv_dim=problem.qkv_dim,
        hidden=problem.hidden,
        pre_norm=problem.pre_norm,
        single_residual=problem.single_residual,
        parts=parts,
        units=units,
        scratch_size=partial_sums + max(heads * head_memory, parts * part_memory),
        private_size=head_memory,
        outputs=min(tiling["outputs"], padded(head_dim)),
        inner=_inner(problem, tiling, dim),
        back_inner=_inner(problem, tiling, head_dim),
        per_load=_LOAD_BYTES // problem.weight_dtype.itemsize,
        per_register=_REGISTER_BYTES // problem.dtype.itemsize,
    )
    mlp = replace(
        attention,
        warps=mlp_tiling["warps"],
        private_size=part_memory,
        outputs=min(mlp_tiling["outputs"], padded(units)),
        inner=_inner(problem, mlp_tiling, dim),
        back_inner=_inner(problem, mlp_tiling, units),
    )
    return (
        HalfStep(attention, _groups(problem.heads, wanted=cdiv(tiling["programs"], BRANCHES * problem.batch))),
        HalfStep(mlp, _groups(parts, wanted=cdiv(mlp_tiling["programs"], problem.batch))),
    )


def _look_up(name: str, problem: Problem) -> tuning.Settings:
    return tuning.lookup(
        name,
        dtype=problem.dtype,
        weight_dtype=problem.weight_dtype,
        tf32=problem.dtype == torch.float32 and compat.matmul_uses_tf32(),
        slots=padded(problem.slots),
        dim=problem.dim,
        heads=problem.heads,
        head_dim=padded(problem.head_dim),
        qkv_dim=problem.qkv_dim,
        hidden=problem.hidden,
    )


def _streaming_settings(problem: Problem, tiling: tuning.Settings) -> Settings:
    """For attention over all slots of one head. Threads that the slots leave idle share out the frames."""
    row_bytes = padded(problem.head_dim) * problem.dtype.itemsize
    tile_rows = max(1, tiling["warps"] * WARP_LOAD_BYTES // row_bytes)
    rows = min(tile_rows, padded(problem.slots))
    splits = tile_rows // rows
    return replace(
        attention_settings(problem, training=False, backward=False),
        warps=tiling["warps"],
        rows=rows,
        splits=splits,
        depth=tiling["depth"],
        last_depth=2,
        space_depth=even_depth(cdiv(problem.slots, splits), tiling["depth"]),
    )


def _inner(problem: Problem, tiling: tuning.Settings, inputs: int) -> int:
    """The columns that one matmul sums over, for a layer with so many inputs."""
    return max(min(tiling["inner"], padded(inputs)), _ROW_BYTES // problem.weight_dtype.itemsize)


def _groups(items: int, wanted: int) -> int:
    """The fewest groups of equal size that are at least as many as `wanted`, or else one for each item."""
    return next((groups for groups in range(wanted, items) if items % groups == 0), items)
