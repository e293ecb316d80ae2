"""The inference kernel. A program takes one sample through any number of steps.

Each stage wants another layout, so they meet in `scratch`. It stays in cache, and only the program's own threads need
a barrier. A sample's scratch holds six [N, H, E] frames (the spatial q, k and v, the temporal q, and the attentions'
outputs), three [N, D] inputs of products, and the MLP's hidden units.
"""

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_forward import attend_space_streamed, attend_streamed
from statm_kernels.runtime.triton_common import dense_view, dot, load_vector, standardise, store

# What becomes of a product.
_RETURN, _PROJECT, _RECTIFY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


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
    scratch += sample * (6 * frame_size + s.slots * (3 * s.dim + s.hidden))
    inputs = scratch + 6 * frame_size
    hidden, cells = inputs + 3 * s.slots * s.dim, inputs + slot * s.dim + column
    count = tl.maximum(tl.load(counts + sample), 0)
    x = tl.zeros((s.all_rows, s.dim_columns), tl.float32)

    # Hoisted out of this loop, the addresses of all the weights would not fit in registers.
    for t in tl.range(tl.maximum(frames - length, 0), frames + steps - 1, disable_licm=True):
        if t < frames:
            frame = clip + sample * clip_strides[0] + t * clip_strides[1]
            x = tl.load(frame + slot * clip_strides[2] + column, inside, other=0.0).to(tl.float32)
        if s.pre_norm:
            tl.store(cells, _norm(x, space_gain, space_shift, eps, s), inside)
            tl.store(cells + s.slots * s.dim, _norm(x, time_gain, time_shift, eps, s), inside)
            tl.store(cells + 2 * s.slots * s.dim, _norm(x, memory_gain, memory_shift, eps, s), inside)
        else:
            tl.store(cells, x, inside)
        tl.debug_barrier()
        newest = (count + t) % length * frame_size
        predicts = t >= frames - 1  # earlier frames are only remembered
        blocks = tl.where(predicts, 0, 4), 6, (scratch, keys + newest, values + newest)
        _linear(inputs, s.dim, in_weight, in_bias, s.qkv, blocks, _PROJECT, s)
        tl.debug_barrier()
        if predicts:
            ring = tl.minimum(count + t + 1, length).to(tl.int32), 0, length
            _attend(scratch, keys, values, ring, slot_mask + sample * s.slots, scale, s)
            tl.debug_barrier()
            space = _linear(scratch + 4 * frame_size, s.qkv, space_weight, space_bias, s.dim, (0, 1), _RETURN, s)
            time = _linear(scratch + 5 * frame_size, s.qkv, time_weight, time_bias, s.dim, (0, 1), _RETURN, s)
            if s.pre_norm:
                x = x * (1 if s.single_residual else 2) + space + time
            elif s.single_residual:
                x = _norm(x + space + time, space_gain, space_shift, eps, s)
            else:
                from_space = _norm(x + space, space_gain, space_shift, eps, s)
                x = from_space + _norm(x + time, time_gain, time_shift, eps, s)
            tl.store(cells, _norm(x, mlp_gain, mlp_shift, eps, s) if s.pre_norm else x, inside)
            tl.debug_barrier()
            _linear(inputs, s.dim, up_weight, up_bias, s.hidden, (0, 1, hidden), _RECTIFY, s)
            tl.debug_barrier()
            x += _linear(hidden, s.hidden, down_weight, down_bias, s.dim, (0, 1), _RETURN, s)
            if not s.pre_norm:
                x = _norm(x, mlp_gain, mlp_shift, eps, s)
            # Rounded before it is fed back, so that a rollout equals its steps.
            predicted = x.to(out.dtype.element_ty)
            tl.store(out + ((sample * steps + t - (frames - 1)) * s.slots + slot) * s.dim + column, predicted, inside)
            x = predicted.to(tl.float32)
    tl.debug_barrier()  # every thread has read the count
    tl.store(counts + sample, count + frames + steps - 1)


@triton.jit
def _norm(x: tl.tensor, gain: tl.tensor, shift: tl.tensor, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, s.dim_columns)[None, :]
    return standardise(x, column, s.dim, eps)[0] * load_vector(gain, column, s.dim) + load_vector(shift, column, s.dim)


@triton.jit
def _linear(
    source: tl.tensor, size: tl.constexpr, weight: tl.tensor, bias: tl.tensor, rows: tl.constexpr, blocks: tl.tuple,
    ending: tl.constexpr, s: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[N, size] at `source` times blocks of `rows` rows of a weight. `blocks` is the first, the end and the targets.

    It is one flat loop, so that the pipeline of weights does not drain between tiles.
    """
    tiles: tl.constexpr = (rows + s.dim_columns - 1) // s.dim_columns
    chunks: tl.constexpr = (size + s.inner - 1) // s.inner
    slot = tl.arange(0, s.all_rows)[:, None]
    total = tl.zeros((s.dim_columns, s.all_rows), tl.float32)
    for index in tl.range(blocks[0] * tiles * chunks, blocks[1] * tiles * chunks, num_stages=s.stages):
        block, chunk = index // (tiles * chunks), index % chunks
        row = index // chunks % tiles * s.dim_columns + tl.arange(0, s.dim_columns)
        column = chunk * s.inner + tl.arange(0, s.inner)[None, :]
        # With norms first, blocks 0 to 2, block 3, and blocks 4 and 5 each have an input of their own.
        skip = tl.minimum(tl.maximum(block - 2, 0), 2) * (s.slots * size) if s.pre_norm and ending == _PROJECT else 0
        x = tl.load(source + skip + slot * size + column, (slot < s.slots) & (column < size), other=0.0)
        tile = tl.load(
            weight + (block * rows + row[:, None]) * size + column, (row[:, None] < rows) & (column < size), other=0.0
        )
        start = load_vector(bias + block * rows, row[:, None], rows)
        total = tl.where(chunk == 0, start, total) + dot(tile, tl.trans(x), s)
        if ending != _RETURN and chunk == chunks - 1:
            if ending == _PROJECT:  # blocks 4 and 5 go straight into the ring
                ring = tl.where(block == 4, blocks[2][1], blocks[2][2])
                target, result = tl.where(block < 4, blocks[2][0] + block * (s.slots * rows), ring), total
            else:
                target, result = blocks[2], tl.where(total < 0, 0.0, total)
            tl.store(target + slot * rows + row[None, :], tl.trans(result), (slot < s.slots) & (row[None, :] < rows))
    return tl.trans(total)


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
