"""The kernels of the fused rollout: matmuls that also do what comes before and after them.

A norm before a matmul would keep its operands from going straight from memory to the tensor cores. So it is taken
apart. Its weight, its bias and the subtraction of the mean are folded into the matmul's weight, and the rows of the
result are multiplied by `rstd`. For that, a kernel that writes a tile of the residual stream also writes its `moments`:
[rows, tiles, 2], the mean of each row in each tile, and its sum of squares about that mean.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, Rows, dot, load_rows, load_vector
from statm_kernels.runtime.triton_launch import FULL_PRECISION, INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)


@dataclass(frozen=True, kw_only=True)
class MatmulSettings:
    """What both kernels have in `s`."""

    inputs: int
    dim: int  # of the residual stream
    stream_columns: int  # per tile of the kernels that write it
    padded_stream_tiles: int
    width: int  # divides the length of every row in memory
    rows: int  # per program
    columns: int  # outputs per tile
    depth: int  # inputs per matmul
    stages: int  # such chunks that are in flight
    warps: int
    operand: tl.dtype
    precision: str = FULL_PRECISION
    fuses: bool = False  # as in `RowwiseSettings`


@dataclass(frozen=True, kw_only=True)
class LinearSettings(MatmulSettings):
    """The `s` of `linear_kernel`."""

    outputs: int
    normalises: bool = False
    relu: bool = False
    writes_stream: bool = False
    adds: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionSettings(MatmulSettings):
    """The `s` of `attention_kernel`. A tile's columns are one head's."""

    slots: int
    heads: int
    head_dim: int
    entry_dim: int
    has_ages: bool


@triton.jit
def _write_moments(
    moments: tl.tensor, x: tl.tensor, row: tl.tensor, exists: tl.tensor, tile: tl.tensor, s: tl.constexpr
) -> None:
    """Those of `x`, which is that tile of the stream."""
    size = tl.minimum(s.dim - tile * s.columns, s.columns)
    is_column = tl.arange(0, s.columns)[None, :] < size
    mean = tl.sum(tl.where(is_column, x, 0.0), 1, keep_dims=True) / size
    centred = tl.where(is_column, x - mean, 0.0)
    cell = moments + (row * s.padded_stream_tiles + tile) * 2
    tl.store(cell, mean, exists)
    tl.store(cell + 1, tl.sum(centred * centred, 1, keep_dims=True), exists)


@triton.jit
def _read_rstd(moments: tl.tensor, row: tl.tensor, exists: tl.tensor, eps: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """One over each row's standard deviation, from the moments of its tiles."""
    tile = tl.arange(0, s.padded_stream_tiles)[None, :]
    size = tl.maximum(tl.minimum(s.dim - tile * s.stream_columns, s.stream_columns), 0)
    cell = moments + (row * s.padded_stream_tiles + tile) * 2
    means = tl.load(cell, exists & (size > 0), other=0.0)
    squares = tl.load(cell + 1, exists & (size > 0), other=0.0)
    offsets = means - tl.sum(means * size, 1, keep_dims=True) * (1 / s.dim)
    return tl.rsqrt(tl.sum(squares + size * offsets * offsets, 1, keep_dims=True) * (1 / s.dim) + eps)


@triton.jit
def _beyond_tf32(x: tl.tensor) -> tl.tensor:
    """What the 13 bits that a TF32 matmul ignores add to `x`."""
    return x - (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _times_weight(
    chunk: tl.tensor, weight: Rows, offset: tl.constexpr, column: tl.tensor, s: tl.constexpr
) -> tl.tensor:
    """The share of these input columns in the outputs whose rows of the weight lie `offset` entries after `weight`."""
    tile = load_rows(Rows(weight.pointers + offset, weight.exist), column[:, None], s.inputs)
    if s.operand == tl.float32 and s.precision == "tf32x3" and not _INTERPRETED:
        # Triton's own form of this sends each part through shared memory again, which takes several times as long.
        product = tl.dot(_beyond_tf32(chunk), tile, input_precision="tf32")
        product = tl.dot(chunk, _beyond_tf32(tile), product, input_precision="tf32")
        product = tl.dot(chunk, tile, product, input_precision="tf32")
    else:
        product = dot(chunk, tile, s)
    return product


@triton.jit
def linear_kernel(
    weight: tl.tensor, bias: tl.tensor, x: tl.tensor, out: tl.tensor, moments: tl.tensor,
    rows: tl.tensor, eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of `x @ weight.T + bias`. It may normalise `x`, apply a ReLU, and add to what `out` holds."""
    column_tiles: tl.constexpr = (s.outputs + s.columns - 1) // s.columns
    tile = tl.program_id(0) % column_tiles
    row = (tl.program_id(0) // column_tiles).to(tl.int64) * s.rows + tl.arange(0, s.rows)[:, None]
    exists = row < rows
    output = tile * s.columns + tl.arange(0, s.columns)
    x_rows = Rows(x + row * s.inputs, exists)
    weight_rows = Rows(weight + output[None, :] * s.inputs, output[None, :] < s.outputs)
    if s.normalises:
        rstd = _read_rstd(moments, row, exists, eps, s)

    total = tl.zeros((s.rows, s.columns), tl.float32)
    for start in tl.range(0, s.inputs, s.depth, num_stages=s.stages):
        column = start + tl.arange(0, s.depth)
        total += _times_weight(load_rows(x_rows, column[None, :], s.inputs), weight_rows, 0, column, s)

    if s.normalises:
        total *= rstd
    total += load_vector(bias, output[None, :], s.outputs)
    if s.relu:
        total = tl.where(total < 0, 0.0, total)  # NaN stays NaN
    cell = out + row * s.outputs + output[None, :]
    inside = exists & (output[None, :] < s.outputs)
    if s.adds:
        total += tl.load(cell, inside, other=0.0)
        tl.debug_barrier()  # several warps may hold one cell of a small tile, and all must have read it
    total = total.to(s.operand)
    tl.store(cell, total, inside)
    if s.writes_stream:
        _write_moments(moments, total.to(tl.float32), row, exists, tile, s)


@triton.jit
def attention_kernel(
    weight: tl.tensor, bias: tl.tensor, x: tl.tensor, moments: tl.tensor,
    entries: tl.tensor, ages: tl.tensor, count: tl.tensor, attended: tl.tensor,
    rows: tl.tensor, window: tl.tensor, eps: tl.tensor, scale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """One head of a few whole samples, from the norm to time-space attention.

    Args:
        weight, bias: to q, k, v and q_time.
        entries: a ring of [window, rows, entry_dim], from this layer's first column on.
        ages: [window, 2 dim].
        count: the frames written so far.
        attended: [rows, 2 dim], the outputs of time and of space.
    """
    dim: tl.constexpr = s.inputs
    used_rows: tl.constexpr = s.rows // s.slots * s.slots
    in_tile = tl.arange(0, s.rows)
    row = (tl.program_id(0) // s.heads).to(tl.int64) * used_rows + in_tile[:, None]
    exists = (row < rows) & (in_tile[:, None] < used_rows)
    in_head = tl.arange(0, s.columns)
    output = tl.program_id(0) % s.heads * s.head_dim + in_head
    x_rows = Rows(x + row * dim, exists)
    weight_rows = Rows(weight + output[None, :] * dim, in_head[None, :] < s.head_dim)
    rstd = _read_rstd(moments, row, exists, eps, s)

    q = tl.zeros((s.rows, s.columns), tl.float32)
    k = tl.zeros_like(q)
    v = tl.zeros_like(q)
    q_time = tl.zeros_like(q)
    for start in tl.range(0, dim, s.depth, num_stages=s.stages):
        column = start + tl.arange(0, s.depth)
        chunk = load_rows(x_rows, column[None, :], dim)
        q += _times_weight(chunk, weight_rows, 0, column, s)
        k += _times_weight(chunk, weight_rows, dim * dim, column, s)
        v += _times_weight(chunk, weight_rows, 2 * dim * dim, column, s)
        q_time += _times_weight(chunk, weight_rows, 3 * dim * dim, column, s)

    output = output[None, :]
    is_column = in_head[None, :] < s.head_dim
    q = q * rstd + tl.load(bias + output, is_column, other=0.0)
    k = k * rstd + tl.load(bias + dim + output, is_column, other=0.0)
    v = v * rstd + tl.load(bias + 2 * dim + output, is_column, other=0.0)
    q_time = q_time * rstd + tl.load(bias + 3 * dim + output, is_column, other=0.0)

    inside = exists & is_column
    cell = attended + row * (2 * dim) + output
    tl.store(cell + dim, _attend_in_space(q, k, v, scale * LOG2_E, s), inside)
    own_past = Rows(entries + row * s.entry_dim + output, inside)
    own_ages = Rows(ages + output, is_column)
    time = _attend_in_time(q_time * (scale * LOG2_E), own_past, own_ages, tl.load(count), rows, window, s)
    tl.store(cell, time, inside)


@triton.jit
def _attend_in_space(q: tl.tensor, k: tl.tensor, v: tl.tensor, scale: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Each of the tile's samples within itself, by matmuls under a block-diagonal mask."""
    sample = tl.arange(0, s.rows) // s.slots
    if s.rows >= 2 * s.slots:
        # 0 * NaN is NaN, so a value that is not finite would reach the other samples. It spoils its own key instead.
        finite = tl.abs(v.to(s.operand).to(tl.float32)) < float("inf")
        k = tl.where(finite, k, float("nan"))
        v = tl.where(finite, v, 0.0)
    logits = tl.where(sample[:, None] == sample[None, :], dot(q, tl.trans(k), s) * scale, float("-inf"))
    weights = tl.exp2(logits - tl.max(logits, 1, keep_dims=True))
    return dot(weights, v, s) * (1 / tl.sum(weights, 1, keep_dims=True))


@triton.jit
def _attend_in_time(
    q: tl.tensor, past: Rows, ages: Rows, count: tl.tensor, rows: tl.tensor, window: tl.tensor, s: tl.constexpr
) -> tl.tensor:
    """Each row over its own past, by an online softmax. `q` is scaled, and the pointers are to each key's cells."""
    dim: tl.constexpr = s.inputs
    frame_stride = tl.cast(rows, tl.int64) * s.entry_dim
    newest = ((count - 1) % window).to(tl.int32)
    max_logit = tl.full((s.rows, 1), LOWEST, tl.float32)
    weight_sum = tl.zeros((s.rows, 1), tl.float32)
    value_sum = tl.zeros_like(q)
    for age in tl.range(0, tl.minimum(count, window).to(tl.int32), num_stages=s.stages):
        frame = past.pointers + tl.where(age <= newest, newest - age, newest - age + window) * frame_stride
        key = tl.load(frame, past.exist, other=0.0).to(tl.float32)
        value = tl.load(frame + dim, past.exist, other=0.0).to(tl.float32)
        if s.has_ages:
            key += tl.load(ages.pointers + age * (2 * dim), ages.exist, other=0.0)
            value += tl.load(ages.pointers + age * (2 * dim) + dim, ages.exist, other=0.0)
        logit = tl.sum(q * key, 1, keep_dims=True)
        new_max = tl.maximum(max_logit, logit)
        decay = tl.exp2(max_logit - new_max)  # moves the earlier sums to the new maximum
        weight = tl.exp2(logit - new_max)
        weight_sum = weight_sum * decay + weight
        value_sum = value_sum * decay + weight * value
        max_logit = new_max
    return value_sum * (1 / weight_sum)
