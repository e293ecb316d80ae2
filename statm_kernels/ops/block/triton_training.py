"""The kernels between a training step's matmuls: attention with the ring's update, and the residual norms.

The step kernels call the time-space op's kernels, with the ring's update before the forward one and after the backward
one. A program owns the same slots and head of the ring in both parts, so a barrier is all they need, and the second
part finds those rows in cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_backward import backward_kernel
from statm_kernels.ops.time_space.triton_entries import Source, frames_below, load_frames, locate, stream_tile
from statm_kernels.ops.time_space.triton_forward import forward_kernel
from statm_kernels.runtime.triton_common import (
    View,
    dense_view,
    load,
    load_vector,
    standardise,
    standardise_backward,
    store,
    strided_view,
)


class Projections(NamedTuple):
    """Pointers to the six parts of `packed`, [B, N, 6, H, E], or of its gradient."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    q_time: tl.tensor
    k_time: tl.tensor
    v_time: tl.tensor


class NewEntry(NamedTuple):
    """Where a program's `s.rows` slots of the current frame are in the ring."""

    sample: tl.tensor
    head: tl.tensor
    first_slot: tl.tensor
    position: tl.tensor


@triton.jit
def _unpack(packed: tl.tensor, s: tl.constexpr) -> Projections:
    size: tl.constexpr = s.heads * s.head_dim
    return Projections(
        packed, packed + size, packed + 2 * size, packed + 3 * size, packed + 4 * size, packed + 5 * size
    )


@triton.jit
def step_forward_kernel(
    packed: tl.tensor, old_keys: tl.tensor, old_values: tl.tensor, old_counts: tl.tensor, slot_mask: tl.tensor,
    # Outputs.
    keys: tl.tensor, values: tl.tensor, counts: tl.tensor, space: tl.tensor, time: tl.tensor, saved: tl.tensor,
    packed_strides: tl.tuple, ring_strides: tl.tuple, out_strides: tl.tuple,
    batch: tl.tensor, old_length: tl.tensor, length: tl.tensor, scale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Copy the old ring into the new one with this frame added, and then attend. `old_length` is 0 for no old ring."""
    sample, head, row_block = locate(s.row_blocks, s)
    count = tl.maximum(tl.load(old_counts + sample), 0) if old_length > 0 else tl.zeros((), tl.int64)
    tl.store(counts + sample, count + 1)
    entry = NewEntry(sample, head, first_slot=row_block * s.rows, position=(count % length).to(tl.int32))
    frame = _unpack(packed, s)
    _append(old_keys, strided_view(frame.k_time, packed_strides, sample, head), keys, entry, old_length, length, s)
    _append(old_values, strided_view(frame.v_time, packed_strides, sample, head), values, entry, old_length, length, s)
    tl.debug_barrier()
    forward_kernel(
        q_time=frame.q_time, keys=keys, values=values, q=frame.q, k=frame.k, v=frame.v,
        counts=counts, slot_mask=slot_mask, out=time, out_space=space, saved=saved,
        q_time_strides=packed_strides, keys_strides=ring_strides, values_strides=ring_strides,
        q_strides=packed_strides, k_strides=packed_strides, v_strides=packed_strides, out_strides=out_strides,
        mask_stride=s.slots, batch=batch, length=length, scale=scale, s=s,
        # The block has no age tables, dropout or window.
        age_keys=None, age_values=None, age_keys_strides=None, age_values_strides=None,
        seed=None, dropout_threshold=None, dropout_rescale=None, window=None,
    )  # fmt: skip


@triton.jit
def _append(
    old_ring: tl.tensor,
    frame: View,
    new_ring: tl.tensor,
    entry: NewEntry,
    old_length: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Copy this program's rows of the old ring to the new one, but with `frame` at the entry's position."""
    tile = stream_tile(entry.first_slot, s)
    split, slot, column = tile
    inside = (slot < s.slots) & (column < s.head_dim)
    old = Source(dense_view(old_ring, entry.sample, entry.head, old_length, s), ages=None)
    new = dense_view(new_ring, entry.sample, entry.head, length, s)
    current = load(frame, 0, slot, column, inside)
    for start in range(0, length, s.depth * s.splits):
        first = start + split
        in_old = frames_below(old_length, first, s.depth, flags=None, s=s)
        old_frames = load_frames(old, ring=None, first_frame=first, tile=tile, visible=in_old, s=s)
        for step in tl.static_range(s.depth):
            position = first + step * s.splits
            exists = (position < length) & inside
            store(new, position, slot, column, exists, tl.where(position == entry.position, current, old_frames[step]))


@triton.jit
def step_backward_kernel(
    packed: tl.tensor, keys: tl.tensor, values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, saved: tl.tensor,
    grad_space: tl.tensor, grad_time: tl.tensor, later_grad_keys: tl.tensor, later_grad_values: tl.tensor,
    # Outputs.
    grad_packed: tl.tensor, grad_keys: tl.tensor, grad_values: tl.tensor,
    packed_strides: tl.tuple, ring_strides: tl.tuple, out_strides: tl.tuple, later_strides: tl.tuple,
    batch: tl.tensor, later_length: tl.tensor, length: tl.tensor, scale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Differentiate the attention, and then the ring's update.

    `grad_keys` and `grad_values` first get this attention's gradient of the new ring, and end as that of the old ring.
    The `later_` gradients are what later steps gave the new ring; `later_length` is 0 if they gave none.
    """
    frame = _unpack(packed, s)
    grad_frame = _unpack(grad_packed, s)
    backward_kernel(
        q_time=frame.q_time, keys=keys, values=values, q=frame.q, k=frame.k, v=frame.v,
        counts=counts, slot_mask=slot_mask, grad_time=grad_time, grad_space=grad_space, saved=saved,
        grad_q_time=grad_frame.q_time, grad_keys=grad_keys, grad_values=grad_values,
        grad_q=grad_frame.q, grad_k=grad_frame.k, grad_v=grad_frame.v,
        q_time_strides=packed_strides, keys_strides=ring_strides, values_strides=ring_strides,
        q_strides=packed_strides, k_strides=packed_strides, v_strides=packed_strides,
        out_strides=out_strides, grad_strides=packed_strides,
        mask_stride=s.slots, batch=batch, length=length, scale=scale, s=s,
        # The block has no age tables, dropout or window.
        age_keys=None, age_values=None, age_keys_strides=None, age_values_strides=None,
        seed=None, dropout_threshold=None, dropout_rescale=None, window=None,
    )  # fmt: skip
    sample, head, part = locate(s.space_parts + s.time_parts, s)
    if part >= s.space_parts:  # a program for time
        tl.debug_barrier()
        first_slot = (part - s.space_parts) * s.rows
        position = ((tl.load(counts + sample) - 1) % length).to(tl.int32)
        entry = NewEntry(sample, head, first_slot, position)
        later_keys = strided_view(later_grad_keys, later_strides, sample, head)
        later_values = strided_view(later_grad_values, later_strides, sample, head)
        grad_k = strided_view(grad_frame.k_time, packed_strides, sample, head)
        grad_v = strided_view(grad_frame.v_time, packed_strides, sample, head)
        _append_backward(grad_keys, later_keys, grad_k, entry, later_length, length, s)
        _append_backward(grad_values, later_values, grad_v, entry, later_length, length, s)


@triton.jit
def _append_backward(
    grad_ring: tl.tensor,
    later: View,
    grad_frame: View,
    entry: NewEntry,
    later_length: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Add `later` to `grad_ring`, and move the new entry's gradient to `grad_frame`. That leaves the old ring's."""
    tile = stream_tile(entry.first_slot, s)
    split, slot, column = tile
    inside = (slot < s.slots) & (column < s.head_dim)
    own = dense_view(grad_ring, entry.sample, entry.head, length, s)
    for start in range(0, length, s.depth * s.splits):
        first = start + split
        exists = frames_below(length, first, s.depth, flags=None, s=s)
        in_later = frames_below(later_length, first, s.depth, flags=None, s=s)
        own_grads = load_frames(Source(own, ages=None), ring=None, first_frame=first, tile=tile, visible=exists, s=s)
        later_grads = load_frames(
            Source(later, ages=None), ring=None, first_frame=first, tile=tile, visible=in_later, s=s
        )
        tl.debug_barrier()  # threads that hold copies of a cell must all read it before one writes
        for step in tl.static_range(s.depth):
            position = first + step * s.splits
            total = own_grads[step].to(tl.float32) + later_grads[step].to(tl.float32)
            is_new = position == entry.position
            store(grad_frame, 0, slot, column, is_new & inside, total)
            store(own, position, slot, column, exists[step] & inside, tl.where(is_new, 0.0, total))


class NormTile(NamedTuple):
    """`s.rows` rows of a contiguous [rows, D] tensor."""

    offset: tl.tensor
    inside: tl.tensor
    column: tl.tensor


@triton.jit
def _norm_tile(first_row: tl.tensor, rows: tl.tensor, s: tl.constexpr) -> NormTile:
    row = first_row + tl.arange(0, s.rows)[:, None]
    column = tl.arange(0, s.padded_width)[None, :]
    # With a column for every cell, parameters are loaded in the tile's own layout, and not through shared memory.
    column = tl.broadcast_to(column, (s.rows, s.padded_width))
    return NormTile(offset=row.to(tl.int64) * s.width + column, inside=(row < rows) & (column < s.width), column=column)


@triton.jit
def _standardised_sum(
    x: tl.tensor, y: tl.tensor, linear_bias: tl.tensor, tile: NormTile, eps: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """`standardise(x + y + linear_bias)`. `x` is loaded already, and the other two are pointers."""
    total = x + tl.load(y + tile.offset, tile.inside, other=0.0) + load_vector(linear_bias, tile.column, s.width)
    return standardise(total, tile.column, s.width, eps)


@triton.jit
def norm_forward_kernel(
    x: tl.tensor,
    y: tl.tensor, linear_bias: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    y2: tl.tensor, linear_bias2: tl.tensor, weight2: tl.tensor, bias2: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`out = LayerNorm(x + y + linear_bias)`, plus the same for the second branch if `s.paired`."""
    tile = _norm_tile(tl.program_id(0) * s.rows, rows, s)
    residual = tl.load(x + tile.offset, tile.inside, other=0.0).to(tl.float32)
    x_hat, _ = _standardised_sum(residual, y, linear_bias, tile, eps, s)
    total = x_hat * load_vector(weight, tile.column, s.width) + load_vector(bias, tile.column, s.width)
    if s.paired:
        x_hat, _ = _standardised_sum(residual, y2, linear_bias2, tile, eps, s)
        total += x_hat * load_vector(weight2, tile.column, s.width) + load_vector(bias2, tile.column, s.width)
    tl.store(out + tile.offset, total, tile.inside)


@triton.jit
def norm_backward_kernel(
    x: tl.tensor,
    y: tl.tensor, linear_bias: tl.tensor, weight: tl.tensor,
    y2: tl.tensor, linear_bias2: tl.tensor, weight2: tl.tensor,
    grad_output: tl.tensor,
    # Outputs.
    grad_x: tl.tensor, grad_y: tl.tensor, grad_y2: tl.tensor, partial_sums: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`partial_sums` is [programs, branches, 3, D]: each program's share of `linear_bias`, `weight` and `bias`."""
    column = tl.arange(0, s.padded_width)[None, :]
    zeros = tl.zeros((s.rows, s.padded_width), tl.float32)
    grad_linear_bias = zeros
    grad_weight = zeros
    grad_linear_bias2 = zeros
    grad_weight2 = zeros
    grad_bias = zeros  # the same for both branches
    for first_row in range(tl.program_id(0) * s.rows, rows, tl.num_programs(0) * s.rows):
        tile = _norm_tile(first_row, rows, s)
        residual = tl.load(x + tile.offset, tile.inside, other=0.0).to(tl.float32)
        grad = tl.load(grad_output + tile.offset, tile.inside, other=0.0).to(tl.float32)
        x_hat, rstd = _standardised_sum(residual, y, linear_bias, tile, eps, s)
        grad_sum = standardise_backward(grad * load_vector(weight, tile.column, s.width), x_hat, rstd, s.width)
        grad_linear_bias += grad_sum
        grad_weight += grad * x_hat
        grad_bias += grad
        if s.paired:
            x_hat, rstd = _standardised_sum(residual, y2, linear_bias2, tile, eps, s)
            grad_sum2 = standardise_backward(grad * load_vector(weight2, tile.column, s.width), x_hat, rstd, s.width)
            grad_linear_bias2 += grad_sum2
            grad_weight2 += grad * x_hat
            tl.store(grad_y2 + tile.offset, grad_sum2, tile.inside)
        tl.store(grad_y + tile.offset, grad_sum, tile.inside)
        tl.store(grad_x + tile.offset, grad_sum + grad_sum2 if s.paired else grad_sum, tile.inside)

    sums = (grad_linear_bias, grad_weight, grad_bias, grad_linear_bias2, grad_weight2, grad_bias)
    count: tl.constexpr = 6 if s.paired else 3
    for index in tl.static_range(count):
        total = tl.sum(sums[index], 0, keep_dims=True)
        tl.store(partial_sums + (tl.program_id(0) * count + index) * s.width + column, total, column < s.width)
