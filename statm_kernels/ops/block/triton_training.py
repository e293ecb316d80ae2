"""The kernels between a training step's matrix products.

The step kernels are the op's kernels with the ring's update around them. A program owns the same rows of the ring in
both, so a barrier is all they need, and the second part finds the rows in cache. `packed` is [B, N, 6, H, E].
"""

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_backward import backward_kernel
from statm_kernels.ops.time_space.triton_entries import load_frames, locate, stream_indices, visible_frames
from statm_kernels.ops.time_space.triton_forward import forward_kernel
from statm_kernels.runtime.triton_common import (
    dense_view,
    load,
    load_vector,
    standardise,
    standardise_backward,
    store,
    strided_view,
)


@triton.jit
def step_forward_kernel(
    packed: tl.tensor, old_keys: tl.tensor, old_values: tl.tensor, old_counts: tl.tensor, slot_mask: tl.tensor,
    keys: tl.tensor, values: tl.tensor, counts: tl.tensor, space: tl.tensor, time: tl.tensor, kept: tl.tensor,
    packed_strides: tl.tuple, ring_strides: tl.tuple, out_strides: tl.tuple,
    batch: tl.tensor, old_length: tl.tensor, length: tl.tensor, scale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, part = locate(s.row_blocks, s)
    size: tl.constexpr = s.heads * s.width
    count = tl.maximum(tl.load(old_counts + sample), 0) if old_length > 0 else tl.zeros((), tl.int64)
    tl.store(counts + sample, count + 1)
    place = sample, head, part * s.rows, (count % length).to(tl.int32)
    _append(old_keys, strided_view(packed + 4 * size, packed_strides, sample, head), keys, place, old_length, length, s)
    _append(
        old_values, strided_view(packed + 5 * size, packed_strides, sample, head), values, place, old_length, length, s
    )
    tl.debug_barrier()
    # There are no age tables and no seed, so other pointers fill their places.
    forward_kernel(
        packed + 3 * size, keys, values, packed, packed + size, packed + 2 * size, keys, keys,
        counts, slot_mask, counts, time, space, kept,
        packed_strides, ring_strides, ring_strides, packed_strides, packed_strides, packed_strides,
        ring_strides, ring_strides, out_strides,
        s.slots, batch, length, scale, 0, 1.0, 0,
        s,
    )  # fmt: skip


@triton.jit
def _append(
    old_ring: tl.tensor,
    frame: tl.tuple,
    ring: tl.tensor,
    place: tl.tuple,
    old_length: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    sample, head, first_slot, position = place
    split, slot, column = stream_indices(first_slot, s)
    inside = (slot < s.slots) & (column < s.width)
    old, new = dense_view(old_ring, sample, head, old_length, s), dense_view(ring, sample, head, length, s)
    entry = load(frame, 0, slot, column, inside)
    for start in range(0, length, s.depth * s.splits):
        held = visible_frames(None, (old_length, 0, 0), start + split, s.depth, False, s)
        tiles = load_frames((old, old), None, start + split, slot, column, held, False, s)
        for step in tl.static_range(s.depth):
            at = start + split + step * s.splits
            store(new, at, slot, column, (at < length) & inside, tl.where(at == position, entry, tiles[step]))


@triton.jit
def step_backward_kernel(
    packed: tl.tensor, keys: tl.tensor, values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, kept: tl.tensor,
    d_space: tl.tensor, d_time: tl.tensor, later_d_keys: tl.tensor, later_d_values: tl.tensor,
    d_packed: tl.tensor, d_keys: tl.tensor, d_values: tl.tensor,
    packed_strides: tl.tuple, ring_strides: tl.tuple, out_strides: tl.tuple, later_strides: tl.tuple,
    batch: tl.tensor, later_length: tl.tensor, length: tl.tensor, scale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    size: tl.constexpr = s.heads * s.width
    backward_kernel(
        packed + 3 * size, keys, values, packed, packed + size, packed + 2 * size, keys, keys,
        counts, slot_mask, counts, d_time, d_space, kept,
        d_packed + 3 * size, d_keys, d_values, d_packed, d_packed + size, d_packed + 2 * size,
        packed_strides, ring_strides, ring_strides, packed_strides, packed_strides, packed_strides,
        ring_strides, ring_strides, out_strides, packed_strides,
        s.slots, batch, length, scale, 0, 1.0, 0,
        s,
    )  # fmt: skip
    sample, head, part = locate(s.space_parts + s.time_parts, s)
    if part >= s.space_parts:
        tl.debug_barrier()
        place = sample, head, (part - s.space_parts) * s.rows, ((tl.load(counts + sample) - 1) % length).to(tl.int32)
        later_k = strided_view(later_d_keys, later_strides, sample, head)
        later_v = strided_view(later_d_values, later_strides, sample, head)
        d_k = strided_view(d_packed + 4 * size, packed_strides, sample, head)
        d_v = strided_view(d_packed + 5 * size, packed_strides, sample, head)
        _append_backward(d_keys, later_k, d_k, place, later_length, length, s)
        _append_backward(d_values, later_v, d_v, place, later_length, length, s)


@triton.jit
def _append_backward(
    d_ring: tl.tensor,
    later: tl.tuple,
    d_frame: tl.tuple,
    place: tl.tuple,
    later_length: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Add what later steps found for the new ring, and move the new frame's share out. That leaves the old ring's."""
    sample, head, first_slot, position = place
    split, slot, column = stream_indices(first_slot, s)
    inside = (slot < s.slots) & (column < s.width)
    view = dense_view(d_ring, sample, head, length, s)
    for start in range(0, length, s.depth * s.splits):
        exists = visible_frames(None, (length, 0, 0), start + split, s.depth, False, s)
        given = visible_frames(None, (later_length, 0, 0), start + split, s.depth, False, s)
        own = load_frames((view, view), None, start + split, slot, column, exists, False, s)
        added = load_frames((later, later), None, start + split, slot, column, given, False, s)
        tl.debug_barrier()  # threads that hold copies of a cell must all read it before one writes
        for step in tl.static_range(s.depth):
            at = start + split + step * s.splits
            total = own[step].to(tl.float32) + added[step].to(tl.float32)
            store(d_frame, 0, slot, column, (at == position) & inside, total)
            store(view, at, slot, column, exists[step] & inside, tl.where(at == position, 0.0, total))


@triton.jit
def norm_forward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    y2: tl.tensor,
    bias2: tl.tensor,
    gain2: tl.tensor,
    shift2: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    s: tl.constexpr,
) -> None:
    """LN(x + y + bias), plus the same for a second branch."""
    row, column = tl.program_id(0) * s.rows + tl.arange(0, s.rows)[:, None], tl.arange(0, s.columns)[None, :]
    at, inside = row.to(tl.int64) * s.width + column, (row < rows) & (column < s.width)
    residual = tl.load(x + at, inside, other=0.0).to(tl.float32)
    unit, _ = _branch(residual, y, bias, at, inside, column, eps, s)
    total = unit * load_vector(gain, column, s.width) + load_vector(shift, column, s.width)
    if s.paired:
        unit, _ = _branch(residual, y2, bias2, at, inside, column, eps, s)
        total += unit * load_vector(gain2, column, s.width) + load_vector(shift2, column, s.width)
    tl.store(out + at, total, inside)


@triton.jit
def _branch(
    residual: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    column: tl.tensor,
    eps: tl.tensor,
    s: tl.constexpr,
) -> tl.tuple:
    return standardise(
        residual + tl.load(y + at, inside, other=0.0) + load_vector(bias, column, s.width), column, s.width, eps
    )


@triton.jit
def norm_backward_kernel(
    x: tl.tensor,
    y: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    y2: tl.tensor,
    bias2: tl.tensor,
    gain2: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    d_y2: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    s: tl.constexpr,
) -> None:
    """`partial` is [programs, branches, 3, D]: each program's share of the gradients of bias, gain and shift."""
    column = tl.arange(0, s.columns)[None, :]
    zeros = tl.zeros((s.rows, s.columns), tl.float32)
    d_bias, d_gain, d_bias2, d_gain2, d_shift = zeros, zeros, zeros, zeros, zeros
    for first in range(tl.program_id(0) * s.rows, rows, tl.num_programs(0) * s.rows):
        row = first + tl.arange(0, s.rows)[:, None]
        at, inside = row.to(tl.int64) * s.width + column, (row < rows) & (column < s.width)
        residual = tl.load(x + at, inside, other=0.0).to(tl.float32)
        grad = tl.load(d_out + at, inside, other=0.0).to(tl.float32)
        unit, inverse = _branch(residual, y, bias, at, inside, column, eps, s)
        d_sum = standardise_backward(grad * load_vector(gain, column, s.width), unit, inverse, s.width)
        d_bias, d_gain, d_shift = d_bias + d_sum, d_gain + grad * unit, d_shift + grad
        if s.paired:
            unit, inverse = _branch(residual, y2, bias2, at, inside, column, eps, s)
            d_sum2 = standardise_backward(grad * load_vector(gain2, column, s.width), unit, inverse, s.width)
            d_bias2, d_gain2 = d_bias2 + d_sum2, d_gain2 + grad * unit
            tl.store(d_y2 + at, d_sum2, inside)
        tl.store(d_y + at, d_sum, inside)
        tl.store(d_x + at, d_sum + d_sum2 if s.paired else d_sum, inside)
    sums = d_bias, d_gain, d_shift, d_bias2, d_gain2, d_shift
    count: tl.constexpr = 6 if s.paired else 3
    for index in tl.static_range(count):
        total = tl.sum(sums[index], 0, keep_dims=True)
        tl.store(partial + (tl.program_id(0) * count + index) * s.width + column, total, column < s.width)
