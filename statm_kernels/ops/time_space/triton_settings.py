"""The compile-time settings of the kernels. They follow from widths, dtype and keywords, never from batch or length."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, padded


class Tiling(NamedTuple):
    """The free choices of a launch. `bench/tilings.py` times the alternatives on any card."""

    rows: int  # slots per program
    depth: int  # frames that a thread has in flight
    warps: int
    stream_space: bool = False  # forward: read the spatial keys like a ring, not by matrix products
    chunk: int = 64  # the most columns per matrix product


@dataclass(frozen=True)
class Settings:
    slots: int
    heads: int
    width: int
    time: bool
    space: bool
    all_slots: bool
    separate: bool
    training: bool
    counted: bool
    masked: bool
    aged_keys: bool
    aged_values: bool
    dropout: bool
    windowed: bool
    operand: Any
    rows: int
    depth: int
    warps: int
    last_depth: int
    space_depth: int  # 0 for matrix products
    splits: int  # groups of threads that share out the frames of a row
    columns: int  # the width, padded
    chunk: int  # columns per matrix product
    keys: int  # per matrix product
    all_rows: int  # the slots, padded
    row_blocks: int
    time_parts: int  # backward programs per head
    space_parts: int
    precision: str = FULL_PRECISION


def choose_tiling(slots: int, width: int, dtype: torch.dtype, streams: bool, backward: bool) -> Tiling:
    """`streams` says that the call has corresponding-slot attention."""
    # Rows that one warp covers with a 16-byte load from each thread.
    rows_per_warp = 512 / (padded(width) * dtype.itemsize)
    if backward:
        # A float32 product needs each operand twice over, so large ones take fewer columns at a time to avoid spills.
        wide = dtype == torch.float32
        crowded = width > 64 or slots > 32 or (slots > 16 and not streams)
        chunk = 32 if slots > 32 else 64
        if wide and crowded:
            chunk = 16 if slots > 16 else 32
        warps = 8 if slots > 32 and not wide else 4 if slots > 32 or width > 64 or (width > 32 and wide) else 2
        return Tiling(max(1, int(warps * rows_per_warp) // (4 if rows_per_warp > 2 else 2)), 4, warps, chunk=chunk)
    if not streams:
        return Tiling(16, 1, 8 if width > 128 else 2 if rows_per_warp > 2 else 4, chunk=32 if width > 64 else 64)
    if slots > 32:
        return Tiling(8, 4, 8 if width > 128 else 4, chunk=32 if width > 64 else 64)
    rows = max(1, int(rows_per_warp) // (4 if slots > 16 else 8))
    return Tiling(rows, 6 if 2 < rows_per_warp / rows <= 4 else 4, 1, stream_space=True)


def settings_for(inputs: Inputs, options: Options, training: bool, backward: bool) -> Settings:
    _, slots, heads, width = inputs.query.shape
    dtype, time, space = inputs.query.dtype, inputs.q_time is not None, inputs.q is not None
    all_slots = time and options.temporal == "as"
    tiling = choose_tiling(slots, width, dtype, time and not all_slots, backward)
    if inputs.age_keys is not None or inputs.age_values is not None:  # the tables double the loads in flight
        tiling = tiling._replace(depth=min(tiling.depth, 4))
    columns, all_rows = padded(width), padded(slots)
    chunk = min(columns, tiling.chunk)
    splits = max(1, 32 * tiling.warps * 16 // (tiling.rows * columns * dtype.itemsize))
    steps = cdiv(slots, splits)
    row_blocks, chunks = cdiv(slots, tiling.rows), cdiv(width, chunk)
    return Settings(
        slots=slots,
        heads=heads,
        width=width,
        time=time,
        space=space,
        all_slots=all_slots,
        separate=options.separate and not backward,
        training=training and time,
        counted=inputs.counts is not None,
        masked=inputs.slot_mask is not None,
        aged_keys=inputs.age_keys is not None,
        aged_values=inputs.age_values is not None,
        dropout=inputs.seed is not None,
        windowed=options.window > 0,
        operand=OPERAND_TYPES[dtype],
        rows=tiling.rows,
        depth=tiling.depth,
        warps=tiling.warps,
        last_depth=min(tiling.depth, cdiv(6, splits)),
        space_depth=cdiv(steps, cdiv(steps, tiling.depth)) if tiling.stream_space and slots else 0,
        splits=splits,
        columns=columns,
        chunk=chunk,
        keys=16 if columns > 64 or backward or (slots <= 16 and not all_slots) else 32,
        all_rows=all_rows,
        row_blocks=row_blocks,
        time_parts=(chunks if all_slots else row_blocks) if time else 0,
        space_parts=chunks if space else 0,
    )
