"""The inference kernel. A program takes one sample through any number of steps.

Projections and attention want different layouts, so they meet in `scratch`, [B, 6, N, H, E]: the spatial q, k and v,
the temporal q, and the two attentions' outputs. It stays in cache, and only the program's own threads need a barrier.
"""

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_forward import attend_space_streamed, attend_streamed
from statm_kernels.ops.triton_common import dense_view, dot, load_vector, standardise, store


@triton.jit
def rollout_kernel(
    keys: tl.tensor, values: tl.tensor, scratch: tl.tensor, clip: tl.tensor, out: tl.tensor, counts: tl.tensor,
    slot_mask: tl.tensor,
    in_weight: tl.tensor, in_bias: tl.tensor, space_weight: tl.tensor, space_bias: tl.tensor, time_weight: tl.tensor,
    time_bias: tl.tensor, up_weight: tl.tensor, up_bias: tl.tensor, down_weight: tl.tensor, down_bias: tl.tensor,
    space_gain: tl.tensor, space_shift: tl.tensor, mlp_gain: tl.tensor, mlp_shift: tl.tensor, time_gain: tl.tensor,
    time_shift: tl.tensor, memory_gain: tl.tensor, memory_shift: tl.tensor,
    clip_strides: tl.tuple,
    frames: tl.tensor, steps: tl.tensor, length: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(0).to(tl.int64)
    slot, column = tl.arange(0, s.all_rows)[:, None], tl.arange(0, s.dim_columns)[None, :]
    inside = (slot < s.slots) & (column < s.dim)
    frame_size: tl.constexpr = s.slots * s.qkv
    keys, values = keys + sample * length * frame_size, values + sample * length * frame_size
    scratch += sample * 6 * frame_size
    count = tl.maximum(tl.load(counts + sample), 0)
    x = tl.zeros((s.all_rows, s.dim_columns), tl.float32)

    # Hoisted out of this loop, the addresses of all the weights would not fit in registers.
    for t in tl.range(tl.maximum(frames - length, 0), frames + steps - 1, disable_licm=True):
        if t < frames:
            frame = clip + sample * clip_strides[0] + t * clip_strides[1]
            x = tl.load(frame + slot * clip_strides[2] + column, inside, other=0.0).to(tl.float32)
        position = (count + t) % length
        targets = scratch, keys + position * frame_size, values + position * frame_size
        predicts = t >= frames - 1  # earlier frames are only remembered
        if s.pre_norm:  # blocks 0 to 2, 3, and 4 and 5 each have a norm of their own
            for group in tl.range(tl.where(predicts, 0, 2), 3, disable_licm=True):
                gain, shift = (
                    _pick(group, space_gain, time_gain, memory_gain),
                    _pick(group, space_shift, time_shift, memory_shift),
                )
                _project(
                    _norm(x, gain, shift, eps, s),
                    in_weight,
                    in_bias,
                    _pick(group, 0, 3, 4),
                    _pick(group, 3, 4, 6),
                    targets,
                    s,
                )
        else:
            _project(x, in_weight, in_bias, tl.where(predicts, 0, 4), 6, targets, s)
        if predicts:
            tl.debug_barrier()
            ring = tl.minimum(count + t + 1, length).to(tl.int32), 0, length
            _attend(scratch, keys, values, ring, slot_mask + sample * s.slots, scale, s)
            tl.debug_barrier()
            space, time = _read_out(scratch, space_weight, time_weight, s)
            space, time = space + load_vector(space_bias, column, s.dim), time + load_vector(time_bias, column, s.dim)
            if s.pre_norm:
                x = x * (1 if s.single_residual else 2) + space + time
                x += _mlp(_norm(x, mlp_gain, mlp_shift, eps, s), up_weight, up_bias, down_weight, down_bias, s)
            else:
                if s.single_residual:
                    x = _norm(x + space + time, space_gain, space_shift, eps, s)
                else:
                    x = _norm(x + space, space_gain, space_shift, eps, s) + _norm(
                        x + time, time_gain, time_shift, eps, s
                    )
                x = _norm(x + _mlp(x, up_weight, up_bias, down_weight, down_bias, s), mlp_gain, mlp_shift, eps, s)
            # Rounded before it is fed back, so that a rollout equals its steps.
            predicted = x.to(out.dtype.element_ty)
            tl.store(out + ((sample * steps + t - (frames - 1)) * s.slots + slot) * s.dim + column, predicted, inside)
            x = predicted.to(tl.float32)
    tl.debug_barrier()  # every thread has read the count
    tl.store(counts + sample, count + frames + steps - 1)


@triton.jit
def _pick(index: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(index <= 0, first, tl.where(index == 1, second, third))


@triton.jit
def _norm(x: tl.tensor, gain: tl.tensor, shift: tl.tensor, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, s.dim_columns)[None, :]
    return standardise(x, column, s.dim, eps)[0] * load_vector(gain, column, s.dim) + load_vector(shift, column, s.dim)


@triton.jit
def _times_weight(
    x: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    rows: tl.constexpr,
    column: tl.tensor,
    columns: tl.constexpr,
    s: tl.constexpr,
) -> tl.tensor:
    """x times the transpose of a tile of a [rows, columns] weight."""
    mask = (row[:, None] < rows) & (column[None, :] < columns)
    tile = tl.load(weight + row[:, None] * columns + column[None, :], mask, other=0.0)
    return tl.trans(dot(tile, tl.trans(x), s)) if s.weights_first else dot(x, tl.trans(tile), s)


@triton.jit
def _project(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    targets: tl.tuple,
    s: tl.constexpr,
) -> None:
    """Blocks `first` to `end` of the packed projection. Blocks 4 and 5 go straight into the ring."""
    tiles: tl.constexpr = (s.qkv + s.tile - 1) // s.tile
    slot, x = tl.arange(0, s.all_rows)[:, None], x.to(s.operand)
    for index in tl.range(first * tiles, end * tiles, num_stages=s.stages):
        block, row = index // tiles, index % tiles * s.tile + tl.arange(0, s.tile)
        projected = _times_weight(
            x, weight + block * (s.qkv * s.dim), row, s.qkv, tl.arange(0, s.dim_columns), s.dim, s
        )
        projected += load_vector(bias + block * s.qkv, row[None, :], s.qkv)
        target = _pick(block - 3, targets[0] + block * (s.slots * s.qkv), targets[1], targets[2])
        tl.store(target + slot * s.qkv + row[None, :], projected, (slot < s.slots) & (row[None, :] < s.qkv))


@triton.jit
def _attend(
    scratch: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ring: tl.tuple,
    slot_mask: tl.tensor,
    scale: tl.tensor,
    s: tl.constexpr,
) -> None:
    """The op's own device functions, on rows that run over slots and heads together."""
    frame_size: tl.constexpr = s.slots * s.qkv
    column = tl.arange(0, s.columns)[None, :]
    for first in range(0, s.slots * s.heads, s.rows):
        row = first + tl.arange(0, s.rows)[:, None]
        slot, head = row // s.heads, row % s.heads
        context, indices = (0, head, slot_mask, scale), (row * 0, slot, column)
        q, k = dense_view(scratch, 0, head, 1, s), dense_view(scratch + frame_size, 0, head, 1, s)
        v, q_time = (
            dense_view(scratch + 2 * frame_size, 0, head, 1, s),
            dense_view(scratch + 3 * frame_size, 0, head, 1, s),
        )
        key_view, value_view = dense_view(keys, 0, head, 1, s), dense_view(values, 0, head, 1, s)
        space = attend_space_streamed(context, q, indices, k, v, s)
        time, _ = attend_streamed(
            context, q_time, indices, (key_view, key_view), (value_view, value_view), ring, True, s
        )
        inside = (slot < s.slots) & (column < s.width)
        store(dense_view(scratch + 4 * frame_size, 0, head, 1, s), 0, slot, column, inside, space)
        store(dense_view(scratch + 5 * frame_size, 0, head, 1, s), 0, slot, column, inside, time)


@triton.jit
def _read_out(scratch: tl.tensor, space_weight: tl.tensor, time_weight: tl.tensor, s: tl.constexpr) -> tl.tuple:
    slot, row = tl.arange(0, s.all_rows)[:, None], tl.arange(0, s.dim_columns)
    space = tl.zeros((s.all_rows, s.dim_columns), tl.float32)
    time = tl.zeros((s.all_rows, s.dim_columns), tl.float32)
    for start in tl.range(0, s.qkv, s.pair_tile, num_stages=s.stages):
        column = start + tl.arange(0, s.pair_tile)
        attended = scratch + (4 * s.slots + slot) * s.qkv + column[None, :]
        inside = (slot < s.slots) & (column[None, :] < s.qkv)
        from_space, from_time = (
            tl.load(attended, inside, other=0.0),
            tl.load(attended + s.slots * s.qkv, inside, other=0.0),
        )
        space += _times_weight(from_space, space_weight, row, s.dim, column, s.qkv, s)
        time += _times_weight(from_time, time_weight, row, s.dim, column, s.qkv, s)
    return space, time


@triton.jit
def _mlp(
    x: tl.tensor,
    up_weight: tl.tensor,
    up_bias: tl.tensor,
    down_weight: tl.tensor,
    down_bias: tl.tensor,
    s: tl.constexpr,
) -> tl.tensor:
    column, x = tl.arange(0, s.dim_columns), x.to(s.operand)
    out = tl.zeros((s.all_rows, s.dim_columns), tl.float32)
    for start in tl.range(0, s.hidden, s.pair_tile, num_stages=s.stages):
        unit = start + tl.arange(0, s.pair_tile)
        hidden = _times_weight(x, up_weight, unit, s.hidden, column, s.dim, s) + load_vector(
            up_bias, unit[None, :], s.hidden
        )
        out += _times_weight(tl.where(hidden < 0, 0.0, hidden), down_weight, column, s.dim, unit, s.hidden, s)
    return out + load_vector(down_bias, column[None, :], s.dim)
