"""The kernels' compile-time settings. They follow from sizes, dtype and keywords, never from batch or ring length."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from triton import cdiv

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, padded

WARP_LOAD_BYTES = 32 * 16  # a 16-byte vector for each thread
_SHORT_RING = 6  # frames that the last pass over a ring aims to cover


class Tiling(NamedTuple):
    """The free choices of a launch. `bench/tilings.py` times the alternatives on any GPU."""

    rows: int  # slots per program
    depth: int  # frames that a thread has in flight
    warps: int
    stream_space: bool = False  # forward: read the spatial keys like a ring, not by matmuls
    chunk: int = 64  # the most columns of head_dim per matmul


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`. Each distinct value is compiled once."""

    # What is computed.
    slots: int
    heads: int
    head_dim: int
    has_time: bool
    has_space: bool
    all_slots: bool  # time attends to the past of all slots, not only the slot's own
    separate: bool  # the branches go to two outputs, unsummed
    training: bool  # the forward kernel saves what the backward kernel needs
    has_counts: bool
    has_slot_mask: bool
    has_age_keys: bool
    has_age_values: bool
    has_dropout: bool
    windowed: bool  # see `Options.window`

    # How it is shared out. Tiles have sides that are powers of two, hence the padded sizes.
    padded_slots: int
    padded_head_dim: int
    warps: int
    rows: int  # slots per program
    row_blocks: int  # forward programs per head
    time_parts: int  # backward programs per head, for time
    space_parts: int  # and for space

    # Streamed keys.
    splits: int  # groups of threads that share out the frames of one slot
    depth: int  # frames that a thread has in flight
    last_depth: int  # the same, in the forward kernel's last pass over the ring
    space_depth: int  # the same, in space; 0 if space is not streamed

    # Shared keys.
    key_block: int  # keys per matmul
    chunk: int  # columns of head_dim per matmul
    operand: tl.dtype  # what a matmul's operands are cast to
    precision: str = FULL_PRECISION

    @property
    def width(self) -> int:
        """The length of a row in memory, from which the launcher works out alignment."""
        return self.head_dim


def choose_tiling(slots: int, head_dim: int, dtype: torch.dtype, streams: bool, backward: bool) -> Tiling:
    """Pick a kernel's tiles. `streams` says that the call has attention over each slot's own past."""
    rows_per_warp = WARP_LOAD_BYTES / (padded(head_dim) * dtype.itemsize)
    if backward:
        return _backward_tiling(slots, head_dim, dtype, streams, rows_per_warp)
    return _forward_tiling(slots, head_dim, streams, rows_per_warp)


def _forward_tiling(slots: int, head_dim: int, streams: bool, rows_per_warp: float) -> Tiling:
    if streams and slots <= 32:
        # Programs of one warp, which need no barrier.
        splits = 4 if slots > 16 else 8
        rows = max(1, int(rows_per_warp) // splits)
        depth = 6 if 2 < rows_per_warp / rows <= 4 else 4
        return Tiling(rows=rows, depth=depth, warps=1, stream_space=True)

    chunk = 32 if head_dim > 64 else 64
    warps = 8 if head_dim > 128 else 4
    if streams:
        return Tiling(rows=8, depth=4, warps=warps, chunk=chunk)
    return Tiling(rows=16, depth=1, warps=2 if rows_per_warp > 2 else warps, chunk=chunk)


def _backward_tiling(slots: int, head_dim: int, dtype: torch.dtype, streams: bool, rows_per_warp: float) -> Tiling:
    is_float32 = dtype == torch.float32
    large = head_dim > 64 or slots > 32 or (slots > 16 and not streams)
    chunk = 32 if slots > 32 else 64
    if is_float32 and large:
        # A float32 matmul needs each operand twice over, so large ones take fewer columns at a time to avoid spills.
        chunk = 16 if slots > 16 else 32

    if slots > 32:
        warps = 4 if is_float32 else 8
    elif head_dim > (32 if is_float32 else 64):
        warps = 4
    else:
        warps = 2

    splits = 4 if rows_per_warp > 2 else 2
    rows = max(1, int(warps * rows_per_warp) // splits)
    return Tiling(rows=rows, depth=4, warps=warps, chunk=chunk)


def even_depth(steps: int, most: int) -> int:
    """The depth that covers `steps` in as few passes as `most` would, with the fewest idle steps."""
    passes = cdiv(steps, most)
    return cdiv(steps, passes)


def settings_for(inputs: Inputs, options: Options, training: bool, backward: bool) -> Settings:
    """The settings of the forward kernel, or of the backward kernels, for one call."""
    _, slots, heads, head_dim = inputs.query.shape
    dtype = inputs.query.dtype
    has_time = inputs.q_time is not None
    has_space = inputs.q is not None
    all_slots = has_time and options.temporal == "as"
    streams = has_time and not all_slots

    tiling = choose_tiling(slots, head_dim, dtype, streams, backward)
    if inputs.age_keys is not None or inputs.age_values is not None:  # the tables double the loads in flight
        tiling = tiling._replace(depth=min(tiling.depth, 4))
    padded_head_dim = padded(head_dim)
    splits = max(1, tiling.warps * WARP_LOAD_BYTES // (tiling.rows * padded_head_dim * dtype.itemsize))
    row_blocks = cdiv(slots, tiling.rows)
    chunk = min(padded_head_dim, tiling.chunk)
    chunks = cdiv(head_dim, chunk)
    time_parts = chunks if all_slots else row_blocks
    small_key_block = padded_head_dim > 64 or backward or (slots <= 16 and not all_slots)
    return Settings(
        slots=slots,
        heads=heads,
        head_dim=head_dim,
        has_time=has_time,
        has_space=has_space,
        all_slots=all_slots,
        separate=options.separate and not backward,
        training=training and has_time,
        has_counts=inputs.counts is not None,
        has_slot_mask=inputs.slot_mask is not None,
        has_age_keys=inputs.age_keys is not None,
        has_age_values=inputs.age_values is not None,
        has_dropout=inputs.seed is not None,
        windowed=options.window > 0,
        padded_slots=padded(slots),
        padded_head_dim=padded_head_dim,
        warps=tiling.warps,
        rows=tiling.rows,
        row_blocks=row_blocks,
        time_parts=time_parts if has_time else 0,
        space_parts=chunks if has_space else 0,
        splits=splits,
        depth=tiling.depth,
        last_depth=min(tiling.depth, cdiv(_SHORT_RING, splits)),
        space_depth=even_depth(cdiv(slots, splits), tiling.depth) if tiling.stream_space and slots else 0,
        key_block=16 if small_key_block else 32,
        chunk=chunk,
        operand=OPERAND_TYPES[dtype],
    )
