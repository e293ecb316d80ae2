"""The kernels. A program takes a tile of consecutive rows, whatever groups they belong to, of one head.

Those groups' rows on the other side are consecutive too, so the program walks over them under a block-diagonal mask.
Tiny groups thus fill a tile together, a large one is spread over programs, and the grid needs no offset on the host.
"""

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, dot, dropout_factor


@triton.jit
def _locate(rows: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The program's head, rows, which of them exist, and the columns that it writes."""
    program = tl.program_id(0)
    row = program // (s.chunks * s.heads) * s.tile + tl.arange(0, s.tile)[:, None]
    column = program % s.chunks * s.chunk + tl.arange(0, s.chunk)[None, :]
    return program // s.chunks % s.heads, row, row < rows, column


@triton.jit
def _partners(
    row: tl.tensor, exists: tl.tensor, own: tl.tensor, other: tl.tensor, groups: tl.tensor, others: tl.tensor
) -> tl.tuple:
    """For each row, where its group starts and ends on the other side; then the same for the whole tile."""
    group, span = tl.zeros_like(row), groups
    while span > 1:  # finds the last group that starts at or before the row
        middle = group + span // 2
        group = tl.where(tl.load(own + middle) <= row, middle, group)
        span -= span // 2
    exists &= groups > 0
    first = _within(tl.load(other + group, exists, other=others), others)
    end = _within(tl.load(other + group + 1, exists, other=0), others)
    return first, end, tl.min(first), tl.max(end)


@triton.jit
def _within(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@triton.jit
def _rows(pointer: tl.tensor, strides: tl.tuple, head: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tuple:
    return pointer + head * strides[1] + row * strides[0], exists


@triton.jit
def _dense_rows(pointer: tl.tensor, head: tl.tensor, row: tl.tensor, exists: tl.tensor, s: tl.constexpr) -> tl.tuple:
    return pointer + (row.to(tl.int64) * s.heads + head) * s.width, exists


@triton.jit
def _load(rows: tl.tuple, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return tl.load(rows[0] + column, rows[1] & (column < s.width), other=0.0)


@triton.jit
def _store(rows: tl.tuple, column: tl.tensor, x: tl.tensor, s: tl.constexpr) -> None:
    tl.store(rows[0] + column, x, rows[1] & (column < s.width))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """A weight of zero would not keep one group's NaN from the others in the tile."""
    return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, tl.zeros_like(x))


@triton.jit
def _products(left: tl.tuple, right: tl.tuple, s: tl.constexpr) -> tl.tensor:
    """[left rows, right rows], over all columns. Whole rows would not fit in registers."""
    products = tl.zeros((s.tile, s.tile), tl.float32)
    for start in range(0, s.width, s.inner):
        column = start + tl.arange(0, s.inner)[None, :]
        products += dot(_load(left, column, s), tl.trans(_load(right, column, s)), s)
    return products


@triton.jit
def _kept(dropout: tl.tuple, head: tl.tensor, query: tl.tensor, key: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return dropout_factor(dropout, query * s.heads + head, 2 * key) if s.dropping else 1.0


@triton.jit
def forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    s: tl.constexpr,
) -> None:
    head, query, exists, column = _locate(queries, s)
    first, end, start, stop = _partners(query, exists, q_offsets, k_offsets, groups, keys)
    query_rows = _rows(q, q_strides, head, query, exists)
    top, total = tl.full((s.tile, 1), LOWEST, tl.float32), tl.zeros((s.tile, 1), tl.float32)
    sums = tl.zeros((s.tile, s.chunk), tl.float32)
    for step in range(start, stop, s.tile):
        down, across = step + tl.arange(0, s.tile)[:, None], step + tl.arange(0, s.tile)[None, :]
        values = _load(_rows(v, v_strides, head, down, down < stop), column, s)
        # NaN for a key whose value is not finite, and otherwise 0. Through its logit it reaches its own group alone.
        poison = tl.sum(values.to(tl.float32) * 0.0, 1)[None, :]
        logits = _products(query_rows, _rows(k, k_strides, head, down, down < stop), s) * (scale * LOG2_E) + poison
        logits = tl.where((first <= across) & (across < end), logits, float("-inf"))
        higher = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        weights, decay = tl.exp2(logits - higher), tl.exp2(top - higher)
        top, total = higher, total * decay + tl.sum(weights, 1, keep_dims=True)
        sums = sums * decay + dot(weights * _kept((seed, threshold, gain), head, query, across, s), _finite(values), s)
    total = tl.where(total == 0, 1.0, total)
    _store(_dense_rows(out, head, query, exists, s), column, sums / total, s)
    if s.training:
        writes = exists & (tl.program_id(0) % s.chunks == 0)
        tl.store(log_totals + query.to(tl.int64) * s.heads + head, top + tl.log2(total), writes)


@triton.jit
def _weights(
    pairs: tl.tuple, log_total: tl.tensor, visible: tl.tensor, kept: tl.tensor, scale: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """The softmax and its incoming gradient. `pairs` are the rows of q and k, then of d_out and v, in either order."""
    weights = tl.exp2(_products(pairs[0], pairs[1], s) * (scale * LOG2_E) - log_total)
    return tl.where(visible, weights, 0.0), tl.where(visible, _products(pairs[2], pairs[3], s) * kept, 0.0)


@triton.jit
def query_grad_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    seed: tl.tensor,
    d_out: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    d_q: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Also writes each query's weighted mean of its weights' gradients, for `key_grad_kernel`."""
    head, query, exists, column = _locate(queries, s)
    first, end, start, stop = _partners(query, exists, q_offsets, k_offsets, groups, keys)
    query_rows, grad_rows = _rows(q, q_strides, head, query, exists), _dense_rows(d_out, head, query, exists, s)
    place = query.to(tl.int64) * s.heads + head
    log_total = tl.load(log_totals + place, exists, other=0.0)
    mean, sums = tl.zeros((s.tile, 1), tl.float32), tl.zeros((s.tile, s.chunk), tl.float32)
    for knows_mean in tl.static_range(2):
        for step in range(start, stop, s.tile):
            down, across = step + tl.arange(0, s.tile)[:, None], step + tl.arange(0, s.tile)[None, :]
            key_rows, visible = _rows(k, k_strides, head, down, down < stop), (first <= across) & (across < end)
            pairs = query_rows, key_rows, grad_rows, _rows(v, v_strides, head, down, down < stop)
            kept = _kept((seed, threshold, gain), head, query, across, s)
            weights, d_weights = _weights(pairs, log_total, visible, kept, scale, s)
            if knows_mean:
                sums += dot(weights * (d_weights - mean), _finite(_load(key_rows, column, s)), s)
            else:
                mean += tl.sum(weights * d_weights, 1, keep_dims=True)
    _store(_dense_rows(d_q, head, query, exists, s), column, sums * scale, s)
    tl.store(means + place, mean, exists & (tl.program_id(0) % s.chunks == 0))


@triton.jit
def key_grad_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_offsets: tl.tensor,
    k_offsets: tl.tensor,
    seed: tl.tensor,
    d_out: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    groups: tl.tensor,
    scale: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    s: tl.constexpr,
) -> None:
    head, key, exists, column = _locate(keys, s)
    first, end, start, stop = _partners(key, exists, k_offsets, q_offsets, groups, queries)
    key_rows, value_rows = _rows(k, k_strides, head, key, exists), _rows(v, v_strides, head, key, exists)
    key_sums, value_sums = tl.zeros((s.tile, s.chunk), tl.float32), tl.zeros((s.tile, s.chunk), tl.float32)
    for step in range(start, stop, s.tile):
        down, across = step + tl.arange(0, s.tile)[:, None], step + tl.arange(0, s.tile)[None, :]
        query_rows = _rows(q, q_strides, head, down, down < stop)
        grad_rows, place = _dense_rows(d_out, head, down, down < stop, s), across.to(tl.int64) * s.heads + head
        log_total = tl.load(log_totals + place, across < stop, other=0.0)
        mean = tl.load(means + place, across < stop, other=0.0)
        visible, kept = (first <= across) & (across < end), _kept((seed, threshold, gain), head, across, key, s)
        weights, d_weights = _weights((key_rows, query_rows, value_rows, grad_rows), log_total, visible, kept, scale, s)
        key_sums += dot(tl.where(visible, weights * (d_weights - mean), 0.0), _finite(_load(query_rows, column, s)), s)
        # The mean is NaN if the query's gradient was not finite.
        value_sums += dot(tl.where(visible, weights * kept + mean * 0.0, 0.0), _finite(_load(grad_rows, column, s)), s)
    _store(_dense_rows(d_k, head, key, exists, s), column, key_sums * scale, s)
    _store(_dense_rows(d_v, head, key, exists, s), column, value_sums, s)
