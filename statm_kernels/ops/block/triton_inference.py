"""The inference kernels: the whole block, in every variant.

A step reads every weight to multiply a few slots by it, so its cost is loading the weights. To spread those loads over
the GPU, a sample is split as in tensor parallelism: attention by branch and head, and the MLP by hidden units. Each
head or part writes a partial sum of its output projection, and the next launch adds them up, in a fixed order. A large
batch fills the GPU anyway, so there a program takes several heads or parts in turn, which changes no bit of the result.

    remember_kernel     the keys and values of a clip's frames before the last, all at once
    attention_kernel    a step's first half: projections, the ring's update, attention, and the output projections
    mlp_kernel          its second half: the residuals and norms after attention, and the MLP

The residual and norm after the MLP open the next launch of `attention_kernel`. After the last step it is launched for
them alone: a kernel of their own would round differently, and a rollout would no longer equal its steps.

`Workspace` lists what a launch hands to the next. Within a program, matmuls and attention each want another layout over
the threads, so they pass their operands through the program's own memory, with a barrier between them.

Until that launch, `counts` leaves out the clip's frames before the last. So for a ring that starts empty, it is the
number of steps taken, and all fed-back steps can be the same launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.block.triton_linear import Linear, Matrix, apply_linears, load_tile, store_tile
from statm_kernels.ops.time_space.triton_entries import Branch, Program, RingCursor, Source, stream_tile
from statm_kernels.ops.time_space.triton_forward import attend_space_streamed, attend_streamed
from statm_kernels.runtime.triton_common import View, dense_view, load_vector, standardise

# What a launch of `attention_kernel` does.
FIRST_STEP = tl.constexpr(0)  # attends from the clip's last frame
LATER_STEP = tl.constexpr(1)  # writes the last step's prediction, and attends from it
FINISH = tl.constexpr(2)  # only writes it, with one program for each sample

# The input projection's blocks of rows: q, k and v for space, and then for time.
_Q = tl.constexpr(0)
_K = tl.constexpr(1)
_V = tl.constexpr(2)
_TIME = tl.constexpr(3)


class Parameters(NamedTuple):
    """Pointers to a layer's parameters."""

    weight: tl.tensor
    bias: tl.tensor


class Workspace(NamedTuple):
    """Pointers to one sample's intermediate results."""

    # In `residuals`, which is float32.
    slots: tl.tensor  # [N, D], the step's input
    mixed: tl.tensor  # [N, D], the slots after attention
    # In `scratch`, which has the matmuls' dtype.
    space: tl.tensor  # [H, N, D], partial sums of the output projection
    time: tl.tensor  # [H, N, D]
    mlp: tl.tensor  # [parts, N, D], partial sums of the MLP's output
    private: tl.tensor  # `s.private_size` elements for each of the sample's programs


class HeadMemory(NamedTuple):
    """Pointers into the own memory of a program of `attention_kernel`."""

    q: tl.tensor  # [N, E], as are the next three
    k: tl.tensor
    v: tl.tensor
    attended: tl.tensor
    query_input: tl.tensor  # [N, D], what the query is projected from
    entry_input: tl.tensor  # and the key and value, if the norms come first


@triton.jit
def remember_kernel(
    keys: tl.tensor, values: tl.tensor, counts: tl.tensor, scratch: tl.tensor, clip: tl.tensor,
    in_weight: tl.tensor, in_bias: tl.tensor, memory_norm_weight: tl.tensor, memory_norm_bias: tl.tensor,
    clip_strides: tl.tuple,
    first_frame: tl.tensor, last_frame: tl.tensor, length: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Add the frames of `clip` from `first_frame` to before `last_frame` to the ring. A program takes one frame."""
    index = tl.program_id(0).to(tl.int64)
    sample = index // (last_frame - first_frame)
    frame = first_frame + index % (last_frame - first_frame)
    x = _load_frame(clip, clip_strides, sample, frame, s)
    entry = scratch + index * (s.slots * s.dim)
    _store_slots(entry, _pre_norm(x, Parameters(memory_norm_weight, memory_norm_bias), eps, s), s)
    tl.debug_barrier()

    position = (tl.maximum(tl.load(counts + sample), 0) + frame) % length
    offset = (sample * length + position) * (s.slots * s.qkv_dim)
    in_proj = Parameters(in_weight, in_bias)
    key = _projection(in_proj, (_TIME + _K) * s.qkv_dim, s.qkv_dim, keys + offset, s.qkv_dim, s)
    value = _projection(in_proj, (_TIME + _V) * s.qkv_dim, s.qkv_dim, values + offset, s.qkv_dim, s)
    apply_linears(_slots(entry, s), (key, value), s.outputs, s.inner, relu=False, s=s)


@triton.jit
def attention_kernel(
    keys: tl.tensor, values: tl.tensor, counts: tl.tensor, scratch: tl.tensor, residuals: tl.tensor,
    clip: tl.tensor, slot_mask: tl.tensor, out: tl.tensor,
    in_weight: tl.tensor, in_bias: tl.tensor, space_weight: tl.tensor, time_weight: tl.tensor,
    space_norm_weight: tl.tensor, space_norm_bias: tl.tensor, time_norm_weight: tl.tensor, time_norm_bias: tl.tensor,
    memory_norm_weight: tl.tensor, memory_norm_bias: tl.tensor,
    down_bias: tl.tensor, mlp_norm_weight: tl.tensor, mlp_norm_bias: tl.tensor,
    clip_strides: tl.tuple,
    phase: tl.tensor, groups: tl.tensor, batch: tl.tensor, last_frame: tl.tensor, steps: tl.tensor, length: tl.tensor,
    scale: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """One `phase` of the way from `clip`, [B, frames, N, D], to `out`, [B, steps, N, D].

    A program takes one branch of one sample, and one of the `groups` into which the heads are dealt.
    """
    # Time takes longer than space, so all its programs start first.
    per_branch = batch * groups
    in_time = tl.program_id(0) < per_branch
    index = tl.program_id(0) % per_branch
    sample = (index // groups).to(tl.int64)
    group = index % groups
    is_first = in_time & (group == 0)  # it writes what all of a sample's programs compute alike
    count = tl.maximum(tl.load(counts + sample), 0)
    work = _workspace(scratch, residuals, sample, s)

    if phase == FIRST_STEP:
        x = _load_frame(clip, clip_strides, sample, last_frame, s)
    else:
        # Rounded before it is fed back, so that a rollout equals its steps.
        x = _prediction(work, down_bias, Parameters(mlp_norm_weight, mlp_norm_bias), eps, s)
        x = x.to(out.dtype.element_ty).to(tl.float32)
        if is_first:
            steps_taken = tl.where(phase == FINISH, steps, count)
            _store_slots(out + (sample * steps + steps_taken - 1) * (s.slots * s.dim), x, s)
    if phase == FINISH:
        tl.debug_barrier()  # every thread has read the count
        tl.store(counts + sample, count + last_frame)
        return
    if is_first:
        _store_slots(work.slots, x, s)

    own = _head_memory(work.private + tl.where(in_time, group, s.heads + group) * s.private_size, s)
    space_norm = Parameters(space_norm_weight, space_norm_bias)
    query_norm = _choose(in_time, Parameters(time_norm_weight, time_norm_bias), space_norm)
    _store_slots(own.query_input, _pre_norm(x, query_norm, eps, s), s)
    if s.pre_norm:
        entry_norm = _choose(in_time, Parameters(memory_norm_weight, memory_norm_bias), space_norm)
        _store_slots(own.entry_input, _norm(x, entry_norm, eps, s), s)
    tl.debug_barrier()

    frame = count + last_frame
    ring = RingCursor(
        filled=tl.minimum(frame + 1, length).to(tl.int32), newest=(frame % length).to(tl.int32), length=length
    )
    out_weight = tl.where(in_time, time_weight, space_weight)
    partial_sums = tl.where(in_time, work.time, work.space)
    # Hoisted out of this loop, the addresses of all the tiles would not fit in registers.
    for head in tl.range(group, s.heads, groups, disable_licm=True):
        past = Branch(
            query=_head_view(own.q, s),
            key=Source(dense_view(keys, sample, head, length, s), ages=None),
            value=Source(dense_view(values, sample, head, length, s), ages=None),
            ring=ring,
        )
        _project(Parameters(in_weight, in_bias), head, in_time, own, past, s)
        tl.debug_barrier()
        program = Program(sample, head, slot_mask + sample * s.slots, scale, dropout=None, window=None)
        _attend(program, in_time, own, past, s)
        tl.debug_barrier()
        weight = Matrix(out_weight + head * s.head_dim, s.dim, s.head_dim, stride=s.qkv_dim)
        out_proj = Linear(weight, bias=None, output=_slots(partial_sums + head * (s.slots * s.dim), s))
        apply_linears(_head_matrix(own.attended, s), (out_proj,), s.padded_dim, s.back_inner, relu=False, s=s)


@triton.jit
def _project(
    in_proj: Parameters, head: tl.tensor, in_time: tl.tensor, own: HeadMemory, past: Branch, s: tl.constexpr
) -> None:
    """Write one head's query, key and value. The temporal key and value go straight into the ring."""
    newest = past.ring.newest * past.key.entries.frame_stride
    key_target = tl.where(in_time, past.key.entries.pointer + newest, own.k)
    value_target = tl.where(in_time, past.value.entries.pointer + newest, own.v)
    stride = tl.where(in_time, s.qkv_dim, s.head_dim)
    first_row = tl.where(in_time, _TIME * s.qkv_dim, 0) + head * s.head_dim
    query = _projection(in_proj, first_row + _Q * s.qkv_dim, s.head_dim, own.q, s.head_dim, s)
    key = _projection(in_proj, first_row + _K * s.qkv_dim, s.head_dim, key_target, stride, s)
    value = _projection(in_proj, first_row + _V * s.qkv_dim, s.head_dim, value_target, stride, s)
    if s.pre_norm:
        apply_linears(_slots(own.query_input, s), (query,), s.outputs, s.inner, relu=False, s=s)
        apply_linears(_slots(own.entry_input, s), (key, value), s.outputs, s.inner, relu=False, s=s)
    else:
        apply_linears(_slots(own.query_input, s), (query, key, value), s.outputs, s.inner, relu=False, s=s)


@triton.jit
def _attend(program: Program, in_time: tl.tensor, own: HeadMemory, past: Branch, s: tl.constexpr) -> None:
    """Write one head's attention to `own.attended`, with the time-space op's own functions."""
    column = tl.arange(0, s.padded_head_dim)[None, :]
    for first_slot in range(0, s.slots, s.rows):
        tile = stream_tile(first_slot, s)
        if in_time:
            attended = attend_streamed(program, past, tile, in_time=True, s=s)[0]
        else:
            attended = attend_space_streamed(program, past.query, _head_view(own.k, s), _head_view(own.v, s), tile, s)
        store_tile(_head_matrix(own.attended, s), first_slot + tl.arange(0, s.rows)[:, None], column, attended)


@triton.jit
def mlp_kernel(
    scratch: tl.tensor, residuals: tl.tensor, counts: tl.tensor,
    space_bias: tl.tensor, time_bias: tl.tensor, up_weight: tl.tensor, up_bias: tl.tensor, down_weight: tl.tensor,
    space_norm_weight: tl.tensor, space_norm_bias: tl.tensor, time_norm_weight: tl.tensor, time_norm_bias: tl.tensor,
    mlp_norm_weight: tl.tensor, mlp_norm_bias: tl.tensor,
    groups: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one sample, and one of the `groups` into which the MLP's parts are dealt. It counts the step."""
    sample = (tl.program_id(0) // groups).to(tl.int64)
    group = tl.program_id(0) % groups
    count = tl.maximum(tl.load(counts + sample, group == 0, other=0), 0)
    work = _workspace(scratch, residuals, sample, s)
    x = _load_slots(work.slots, s)
    space = _add_up(work.space, s.heads, space_bias, s)
    time = _add_up(work.time, s.heads, time_bias, s)
    space_norm = Parameters(space_norm_weight, space_norm_bias)
    if s.pre_norm:
        mixed = x * (1 if s.single_residual else 2) + space + time
    elif s.single_residual:
        mixed = _norm(x + space + time, space_norm, eps, s)
    else:
        time_norm = Parameters(time_norm_weight, time_norm_bias)
        mixed = _norm(x + space, space_norm, eps, s) + _norm(x + time, time_norm, eps, s)

    # This program's own memory: the [N, D] input, and then the [N, units] hidden units.
    mlp_input = work.private + group * s.private_size
    _store_slots(mlp_input, _pre_norm(mixed, Parameters(mlp_norm_weight, mlp_norm_bias), eps, s), s)
    tl.debug_barrier()  # also, every thread has now read the count
    if group == 0:
        _store_slots(work.mixed, mixed, s)
        tl.store(counts + sample, count + 1)

    for part in tl.range(group, s.parts, groups, disable_licm=True):
        first_unit = part * s.units
        units = s.units if s.hidden % s.units == 0 else tl.minimum(s.hidden - first_unit, s.units)
        hidden = Matrix(mlp_input + s.slots * s.dim, s.slots, units, s.units)
        up = Linear(Matrix(up_weight + first_unit * s.dim, units, s.dim, s.dim), up_bias + first_unit, hidden)
        apply_linears(_slots(mlp_input, s), (up,), s.outputs, s.inner, relu=True, s=s)
        tl.debug_barrier()
        partial_sum = _slots(work.mlp + part * (s.slots * s.dim), s)
        down = Linear(Matrix(down_weight + first_unit, s.dim, units, s.hidden), bias=None, output=partial_sum)
        apply_linears(hidden, (down,), s.padded_dim, s.back_inner, relu=False, s=s)
        tl.debug_barrier()  # the next part overwrites `hidden`


@triton.jit
def _workspace(scratch: tl.tensor, residuals: tl.tensor, sample: tl.tensor, s: tl.constexpr) -> Workspace:
    size: tl.constexpr = s.slots * s.dim
    slots = residuals + sample * (2 * size)
    space = scratch + sample * s.scratch_size
    time = space + s.heads * size
    mlp = time + s.heads * size
    return Workspace(slots, slots + size, space, time, mlp, private=mlp + s.parts * size)


@triton.jit
def _head_memory(start: tl.tensor, s: tl.constexpr) -> HeadMemory:
    size: tl.constexpr = s.slots * s.head_dim
    inputs = start + 4 * size
    return HeadMemory(start, start + size, start + 2 * size, start + 3 * size, inputs, inputs + s.slots * s.dim)


@triton.jit
def _prediction(
    work: Workspace, down_bias: tl.tensor, mlp_norm: Parameters, eps: tl.tensor, s: tl.constexpr
) -> tl.tensor:
    """The block's output, from what `mlp_kernel` left."""
    x = _load_slots(work.mixed, s) + _add_up(work.mlp, s.parts, down_bias, s)
    return x if s.pre_norm else _norm(x, mlp_norm, eps, s)


@triton.jit
def _add_up(partial_sums: tl.tensor, count: tl.constexpr, bias: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """A linear layer's output, from its [count, N, D] partial sums."""
    total = _load_for_each_slot(bias, s)
    for index in tl.static_range(count):
        total = total + _load_slots(partial_sums + index * (s.slots * s.dim), s)
    return total


@triton.jit
def _projection(
    in_proj: Parameters,
    first_row: tl.tensor,
    rows: tl.constexpr,
    target: tl.tensor,
    target_stride: tl.tensor,
    s: tl.constexpr,
) -> Linear:
    """Some rows of the input projection, whose [N, rows] output goes to `target`."""
    weight = Matrix(in_proj.weight + first_row * s.dim, rows, s.dim, s.dim)
    return Linear(weight, in_proj.bias + first_row, output=Matrix(target, s.slots, rows, target_stride))


@triton.jit
def _choose(condition: tl.tensor, if_true: Parameters, if_false: Parameters) -> Parameters:
    weight = tl.where(condition, if_true.weight, if_false.weight)
    return Parameters(weight, bias=tl.where(condition, if_true.bias, if_false.bias))


@triton.jit
def _norm(x: tl.tensor, norm: Parameters, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, s.padded_dim)[None, :]
    x_hat, _ = standardise(x, column, s.dim, eps)
    return x_hat * _load_for_each_slot(norm.weight, s) + _load_for_each_slot(norm.bias, s)


@triton.jit
def _pre_norm(x: tl.tensor, norm: Parameters, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`norm(x)` in a pre-norm block, and `x` otherwise."""
    return _norm(x, norm, eps, s) if s.pre_norm else x


@triton.jit
def _slots(pointer: tl.tensor, s: tl.constexpr) -> Matrix:
    """The contiguous [N, D] at `pointer`."""
    return Matrix(pointer, s.slots, s.dim, s.dim)


@triton.jit
def _load_slots(pointer: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return load_tile(_slots(pointer, s), tl.arange(0, s.padded_slots)[:, None], tl.arange(0, s.padded_dim)[None, :])


@triton.jit
def _load_for_each_slot(vector: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """[D] as [N, D]. Loaded as one row, it would get a layout of its own and pass through shared memory."""
    column = tl.broadcast_to(tl.arange(0, s.padded_dim)[None, :], (s.padded_slots, s.padded_dim))
    return load_vector(vector, column, s.dim)


@triton.jit
def _store_slots(pointer: tl.tensor, x: tl.tensor, s: tl.constexpr) -> None:
    store_tile(_slots(pointer, s), tl.arange(0, s.padded_slots)[:, None], tl.arange(0, s.padded_dim)[None, :], x)


@triton.jit
def _load_frame(clip: tl.tensor, strides: tl.tuple, sample: tl.tensor, frame: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`clip[sample, frame]` in float32."""
    sample_stride, frame_stride, slot_stride = strides
    slots = Matrix(clip + sample * sample_stride + tl.cast(frame, tl.int64) * frame_stride, s.slots, s.dim, slot_stride)
    return load_tile(slots, tl.arange(0, s.padded_slots)[:, None], tl.arange(0, s.padded_dim)[None, :]).to(tl.float32)


@triton.jit
def _head_view(pointer: tl.tensor, s: tl.constexpr) -> View:
    """The contiguous [N, E] at `pointer`, as attention reads it."""
    return View(pointer, frame_stride=0, slot_stride=s.head_dim)


@triton.jit
def _head_matrix(pointer: tl.tensor, s: tl.constexpr) -> Matrix:
    return Matrix(pointer, s.slots, s.head_dim, s.head_dim)
