"""The kernels' compile-time settings. They follow from sizes, dtype and keywords, never from batch or ring length."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from triton import cdiv

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime import tuning
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, padded

WARP_LOAD_BYTES = 32 * 16  # a 16-byte vector for each thread
_SHORT_RING = 6  # frames that the last pass over a ring aims to cover


class Tiling(NamedTuple):
    """The free choices of a launch. They come from the launch table."""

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
    padded_head_dim = padded(head_dim)
    row_bytes = padded_head_dim * dtype.itemsize
    settings = dict(
        tuning.lookup(
            "time_space_backward" if backward else "time_space_forward",
            dtype=dtype,
            slots=padded(slots),
            head_dim=padded_head_dim,
            row_bytes=row_bytes,
            streams=streams,
        )
    )
    if backward:
        rows_per_load = settings["warps"] * WARP_LOAD_BYTES // row_bytes
        settings["rows"] = max(1, rows_per_load // settings.pop("splits"))
    return Tiling(**settings)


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
