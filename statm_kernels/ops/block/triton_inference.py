"""The inference kernel: the whole block, in every variant. A program takes one sample through any number of steps.

The slots `x` stay in registers. Matmuls and attention each want another layout over the threads, so they pass their
operands through `scratch`, with a barrier between them. It stays in cache, and no other program touches it. A sample's
scratch holds, in order:

- six [N, H, E] frames: the spatial q, k and v, the temporal q, and the outputs of space and time;
- three [N, D] inputs of matmuls, of which only the first is used unless the norms come first;
- the MLP's hidden units, [N, hidden].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_entries import Branch, Program, Ring, Source, StreamTile
from statm_kernels.ops.time_space.triton_forward import attend_space_streamed, attend_streamed
from statm_kernels.runtime.triton_common import dense_view, dot, load_vector, standardise, store

SCRATCH_FRAMES = tl.constexpr(6)
SCRATCH_INPUTS = tl.constexpr(3)

# The input projection's blocks of rows. The first four go to the scratch's frames of the same numbers.
_Q = tl.constexpr(0)
_K = tl.constexpr(1)
_V = tl.constexpr(2)
_Q_TIME = tl.constexpr(3)
_K_TIME = tl.constexpr(4)
_V_TIME = tl.constexpr(5)
# The scratch's last two frames.
_ATTENDED_SPACE = tl.constexpr(4)
_ATTENDED_TIME = tl.constexpr(5)

# What `_matmul` does with its result.
_RETURN = tl.constexpr(0)
_STORE_PROJECTIONS = tl.constexpr(1)
_STORE_RELU = tl.constexpr(2)


class Linear(NamedTuple):
    """Pointers to a linear layer's parameters."""

    weight: tl.tensor
    bias: tl.tensor


class ProjectionTargets(NamedTuple):
    """Where the input projection's blocks go: the temporal key and value straight into the ring."""

    scratch: tl.tensor
    k_time: tl.tensor
    v_time: tl.tensor


@triton.jit
def rollout_kernel(
    keys: tl.tensor, values: tl.tensor, scratch: tl.tensor, clip: tl.tensor, out: tl.tensor, counts: tl.tensor,
    slot_mask: tl.tensor,
    # The `Weights`.
    in_weight: tl.tensor, in_bias: tl.tensor,
    space_weight: tl.tensor, space_bias: tl.tensor, time_weight: tl.tensor, time_bias: tl.tensor,
    up_weight: tl.tensor, up_bias: tl.tensor, down_weight: tl.tensor, down_bias: tl.tensor,
    space_norm_weight: tl.tensor, space_norm_bias: tl.tensor, mlp_norm_weight: tl.tensor, mlp_norm_bias: tl.tensor,
    time_norm_weight: tl.tensor, time_norm_bias: tl.tensor, memory_norm_weight: tl.tensor, memory_norm_bias: tl.tensor,
    clip_strides: tl.tuple,
    frames: tl.tensor, steps: tl.tensor, length: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Observe `clip`, [B, frames, N, D], and predict `out`, [B, steps, N, D]. The ring is updated in place."""
    sample = tl.program_id(0).to(tl.int64)
    sample_stride, frame_stride, slot_stride = clip_strides
    slot = tl.arange(0, s.padded_slots)[:, None]
    column = tl.arange(0, s.padded_dim)[None, :]
    inside = (slot < s.slots) & (column < s.dim)

    frame_size: tl.constexpr = s.slots * s.qkv_dim
    input_size: tl.constexpr = s.slots * s.dim
    keys += sample * length * frame_size
    values += sample * length * frame_size
    scratch += sample * (SCRATCH_FRAMES * frame_size + SCRATCH_INPUTS * input_size + s.slots * s.hidden)
    inputs = scratch + SCRATCH_FRAMES * frame_size
    hidden = inputs + SCRATCH_INPUTS * input_size
    input_cells = inputs + slot * s.dim + column
    count = tl.maximum(tl.load(counts + sample), 0)
    x = tl.zeros((s.padded_slots, s.padded_dim), tl.float32)

    # Frames that the ring would forget before the first prediction are skipped.
    # Hoisted out of this loop, the addresses of all the weights would not fit in registers.
    for t in tl.range(tl.maximum(frames - length, 0), frames + steps - 1, disable_licm=True):
        if t < frames:  # otherwise `x` is the last prediction
            frame = clip + sample * sample_stride + t * frame_stride
            x = tl.load(frame + slot * slot_stride + column, inside, other=0.0).to(tl.float32)

        # Project, and add the frame to the ring.
        if s.pre_norm:
            tl.store(input_cells, _norm(x, space_norm_weight, space_norm_bias, eps, s), inside)
            tl.store(input_cells + input_size, _norm(x, time_norm_weight, time_norm_bias, eps, s), inside)
            tl.store(input_cells + 2 * input_size, _norm(x, memory_norm_weight, memory_norm_bias, eps, s), inside)
        else:
            tl.store(input_cells, x, inside)
        tl.debug_barrier()
        newest = (count + t) % length * frame_size
        predicts = t >= frames - 1  # earlier frames are only remembered
        first_block = tl.where(predicts, _Q, _K_TIME)
        targets = ProjectionTargets(scratch, keys + newest, values + newest)
        in_proj = Linear(in_weight, in_bias)
        _matmul(inputs, in_proj, s.dim, s.qkv_dim, first_block, _V_TIME + 1, _STORE_PROJECTIONS, targets, s)
        tl.debug_barrier()

        if predicts:
            ring = Ring(filled=tl.minimum(count + t + 1, length).to(tl.int32), newest=0, length=length)
            _attend(scratch, keys, values, ring, slot_mask + sample * s.slots, scale, s)
            tl.debug_barrier()
            attended_space = scratch + _ATTENDED_SPACE * frame_size
            space = _linear(attended_space, Linear(space_weight, space_bias), s.qkv_dim, s)
            attended_time = scratch + _ATTENDED_TIME * frame_size
            time = _linear(attended_time, Linear(time_weight, time_bias), s.qkv_dim, s)
            if s.pre_norm:
                x = x * (1 if s.single_residual else 2) + space + time
            elif s.single_residual:
                x = _norm(x + space + time, space_norm_weight, space_norm_bias, eps, s)
            else:
                from_space = _norm(x + space, space_norm_weight, space_norm_bias, eps, s)
                x = from_space + _norm(x + time, time_norm_weight, time_norm_bias, eps, s)

            # The MLP.
            tl.store(input_cells, _norm(x, mlp_norm_weight, mlp_norm_bias, eps, s) if s.pre_norm else x, inside)
            tl.debug_barrier()
            up = Linear(up_weight, up_bias)
            _matmul(inputs, up, s.dim, s.hidden, first_block=0, end_block=1, epilogue=_STORE_RELU, target=hidden, s=s)
            tl.debug_barrier()
            x += _linear(hidden, Linear(down_weight, down_bias), s.hidden, s)
            if not s.pre_norm:
                x = _norm(x, mlp_norm_weight, mlp_norm_bias, eps, s)

            # Rounded before it is fed back, so that a rollout equals its steps.
            predicted = x.to(out.dtype.element_ty)
            out_frame = sample * steps + t - (frames - 1)
            tl.store(out + (out_frame * s.slots + slot) * s.dim + column, predicted, inside)
            x = predicted.to(tl.float32)
    tl.debug_barrier()  # every thread has read the count
    tl.store(counts + sample, count + frames + steps - 1)


@triton.jit
def _norm(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, s.padded_dim)[None, :]
    x_hat, _ = standardise(x, column, s.dim, eps)
    return x_hat * load_vector(weight, column, s.dim) + load_vector(bias, column, s.dim)


@triton.jit
def _linear(source: tl.tensor, layer: Linear, in_features: tl.constexpr, s: tl.constexpr) -> tl.tensor:
    """Apply a layer with D outputs to the [N, in_features] at `source`."""
    return _matmul(source, layer, in_features, s.dim, first_block=0, end_block=1, epilogue=_RETURN, target=None, s=s)


@triton.jit
def _matmul(
    source: tl.tensor,
    layer: Linear,
    in_features: tl.constexpr,
    block_rows: tl.constexpr,
    first_block: tl.tensor,
    end_block: tl.constexpr,
    epilogue: tl.constexpr,
    target: tl.tensor,
    s: tl.constexpr,
) -> tl.tensor:
    """Apply some blocks of a layer, each of `block_rows` outputs, to the [N, in_features] at `source`.

    A block is cut into tiles of `s.padded_dim` outputs, and a tile is summed over chunks of `s.inner` inputs. All three
    are one flat loop, so that the pipeline of weights does not drain between tiles. Returns the last tile.

    `target` is `ProjectionTargets` for `_STORE_PROJECTIONS`, and a pointer for `_STORE_RELU`.
    """
    tiles: tl.constexpr = (block_rows + s.padded_dim - 1) // s.padded_dim
    chunks: tl.constexpr = (in_features + s.inner - 1) // s.inner
    slot = tl.arange(0, s.padded_slots)[:, None]
    total = tl.zeros((s.padded_dim, s.padded_slots), tl.float32)
    for index in tl.range(first_block * tiles * chunks, end_block * tiles * chunks, num_stages=s.stages):
        block = index // (tiles * chunks)
        chunk = index % chunks
        row = index // chunks % tiles * s.padded_dim + tl.arange(0, s.padded_dim)
        column = chunk * s.inner + tl.arange(0, s.inner)[None, :]
        block_source = source
        if s.pre_norm and epilogue == _STORE_PROJECTIONS:
            # Space reads the first input, the temporal query the second, and the temporal key and value the third.
            block_source += tl.minimum(tl.maximum(block - _V, 0), 2) * (s.slots * in_features)
        x = tl.load(block_source + slot * in_features + column, (slot < s.slots) & (column < in_features), other=0.0)
        weight_cells = layer.weight + (block * block_rows + row[:, None]) * in_features + column
        weight = tl.load(weight_cells, (row[:, None] < block_rows) & (column < in_features), other=0.0)
        bias = load_vector(layer.bias + block * block_rows, row[:, None], block_rows)
        total = tl.where(chunk == 0, bias, total) + dot(weight, tl.trans(x), s)
        if epilogue != _RETURN and chunk == chunks - 1:
            if epilogue == _STORE_PROJECTIONS:
                in_ring = tl.where(block == _K_TIME, target.k_time, target.v_time)
                pointer = tl.where(block < _K_TIME, target.scratch + block * (s.slots * block_rows), in_ring)
                result = total
            else:
                pointer = target
                result = tl.where(total < 0, 0.0, total)
            cells = pointer + slot * block_rows + row[None, :]
            tl.store(cells, tl.trans(result), (slot < s.slots) & (row[None, :] < block_rows))
    return tl.trans(total)


@triton.jit
def _attend(
    scratch: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ring: Ring,
    slot_mask: tl.tensor,
    scale: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Attend in space and time with the op's own device functions, on rows that run over slots and heads together.

    The pointers are already at this program's sample, so the sample is 0 here.
    """
    frame_size: tl.constexpr = s.slots * s.qkv_dim
    column = tl.arange(0, s.padded_head_dim)[None, :]
    for first_row in range(0, s.slots * s.heads, s.rows):
        row = first_row + tl.arange(0, s.rows)[:, None]
        slot = row // s.heads
        head = row % s.heads
        program = Program(sample=0, head=head, slot_mask=slot_mask, scale=scale, dropout=None, window=None)
        tile = StreamTile(split=row * 0, slot=slot, column=column)
        q = dense_view(scratch + _Q * frame_size, 0, head, 1, s)
        k = dense_view(scratch + _K * frame_size, 0, head, 1, s)
        v = dense_view(scratch + _V * frame_size, 0, head, 1, s)
        past = Branch(
            query=dense_view(scratch + _Q_TIME * frame_size, 0, head, 1, s),
            key=Source(dense_view(keys, 0, head, 1, s), ages=None),
            value=Source(dense_view(values, 0, head, 1, s), ages=None),
            ring=ring,
        )
        space = attend_space_streamed(program, q, k, v, tile, s)
        time, _ = attend_streamed(program, past, tile, in_time=True, s=s)
        inside = (slot < s.slots) & (column < s.head_dim)
        store(dense_view(scratch + _ATTENDED_SPACE * frame_size, 0, head, 1, s), 0, slot, column, inside, space)
        store(dense_view(scratch + _ATTENDED_TIME * frame_size, 0, head, 1, s), 0, slot, column, inside, time)
