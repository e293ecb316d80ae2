"""The Triton kernels of ragged attention, in which each group of queries attends to its own group of keys.

A program takes a tile of consecutive rows of one head, whatever groups they belong to, and writes one chunk of
head_dim. Those groups' rows on the other side are consecutive too, so the program walks over them under a
block-diagonal mask. Tiny groups thus fill a tile together, a large one is spread over programs, and the grid needs no
offset on the host.

The maths is FlashAttention's: an online softmax forward, which saves each query's log-sum-exp, and weights that are
computed again backward. `delta` is a query's sum of weight * grad_weight.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, Dropout, Rows, dot, dropout_factor, load_rows


class Partners(NamedTuple):
    """The rows on the other side that a tile's rows see: keys for queries, and queries for keys."""

    first: tl.tensor  # [tile, 1]: where each row's group starts there
    end: tl.tensor
    tile_first: tl.tensor  # the same over the whole tile
    tile_end: tl.tensor


class Side(NamedTuple):
    """A tile of one side in the backward pass: queries with the output's gradient, or keys with their values."""

    for_logits: Rows
    for_grad_weights: Rows


@triton.jit
def _locate(rows: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The program's head, its rows, which of them exist, and the columns that it writes."""
    program = tl.program_id(0)
    row = program // (s.chunks * s.heads) * s.tile + tl.arange(0, s.tile)[:, None]
    column = program % s.chunks * s.chunk + tl.arange(0, s.chunk)[None, :]
    head = program // s.chunks % s.heads
    return head, row, row < rows, column


@triton.jit
def _partners(
    row: tl.tensor,
    exists: tl.tensor,
    own_offsets: tl.tensor,
    other_offsets: tl.tensor,
    groups: tl.tensor,
    other_rows: tl.tensor,
) -> Partners:
    # A binary search for the last group that starts at or before the row.
    group = tl.zeros_like(row)
    candidates = groups
    while candidates > 1:
        middle = group + candidates // 2
        group = tl.where(tl.load(own_offsets + middle) <= row, middle, group)
        candidates -= candidates // 2
    exists &= groups > 0
    first = _clamp(tl.load(other_offsets + group, exists, other=other_rows), other_rows)
    end = _clamp(tl.load(other_offsets + group + 1, exists, other=0), other_rows)
    return Partners(first, end, tile_first=tl.min(first), tile_end=tl.max(end))


@triton.jit
def _clamp(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@triton.jit
def _same_group(partners: Partners, other_row: tl.tensor) -> tl.tensor:
    return (partners.first <= other_row) & (other_row < partners.end)


@triton.jit
def _rows(pointer: tl.tensor, strides: tl.tuple, head: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Rows:
    row_stride, head_stride = strides
    return Rows(pointer + head * head_stride + row * row_stride, exists)


@triton.jit
def _dense_rows(pointer: tl.tensor, head: tl.tensor, row: tl.tensor, exists: tl.tensor, s: tl.constexpr) -> Rows:
    return Rows(pointer + (row.to(tl.int64) * s.heads + head) * s.head_dim, exists)


@triton.jit
def _store(rows: Rows, column: tl.tensor, x: tl.tensor, s: tl.constexpr) -> None:
    tl.store(rows.pointers + column, x, rows.exist & (column < s.head_dim))


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Zero what is not finite. A weight of zero would not keep one group's NaN from the others in the tile."""
    return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, tl.zeros_like(x))


@triton.jit
def _dot_rows(left: Rows, right: Rows, s: tl.constexpr) -> tl.tensor:
    """`left @ right.T`, some columns at a time. Whole rows would not fit in registers."""
    dots = tl.zeros((s.tile, s.tile), tl.float32)
    for start in range(0, s.head_dim, s.inner):
        column = start + tl.arange(0, s.inner)[None, :]
        dots += dot(load_rows(left, column, s.head_dim), tl.trans(load_rows(right, column, s.head_dim)), s)
    return dots


@triton.jit
def _weight_dropout(dropout: Dropout, head: tl.tensor, query: tl.tensor, key: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return dropout_factor(dropout, query * s.heads + head, 2 * key) if s.has_dropout else 1.0


@triton.jit
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, seed: tl.tensor,
    out: tl.tensor, logsumexps: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    queries: tl.tensor, keys: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `out`, and in training the base-2 `logsumexps`, [queries, H]."""
    head, query, exists, column = _locate(queries, s)
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    partners = _partners(query, exists, q_offsets, k_offsets, groups, keys)
    query_rows = _rows(q, q_strides, head, query, exists)
    max_logit = tl.full((s.tile, 1), LOWEST, tl.float32)
    weight_sum = tl.zeros((s.tile, 1), tl.float32)
    value_sum = tl.zeros((s.tile, s.chunk), tl.float32)
    for start in range(partners.tile_first, partners.tile_end, s.tile):
        key_down = start + tl.arange(0, s.tile)[:, None]
        key_across = start + tl.arange(0, s.tile)[None, :]
        key_exists = key_down < partners.tile_end
        values = load_rows(_rows(v, v_strides, head, key_down, key_exists), column, s.head_dim)
        # NaN for a key whose value is not finite, and otherwise 0. Through its logit it reaches its own group alone.
        poison = tl.sum(values.to(tl.float32) * 0.0, 1)[None, :]
        key_rows = _rows(k, k_strides, head, key_down, key_exists)
        logits = _dot_rows(query_rows, key_rows, s) * (scale * LOG2_E) + poison
        logits = tl.where(_same_group(partners, key_across), logits, float("-inf"))

        new_max = tl.maximum(max_logit, tl.max(logits, 1, keep_dims=True))
        weights = tl.exp2(logits - new_max)
        decay = tl.exp2(max_logit - new_max)
        max_logit = new_max
        weight_sum = weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
        value_sum *= decay
        weights *= _weight_dropout(dropout, head, query, key_across, s)
        value_sum += dot(weights, _finite(values), s)
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    _store(_dense_rows(out, head, query, exists, s), column, value_sum / weight_sum, s)
    if s.training:
        writes = exists & (tl.program_id(0) % s.chunks == 0)
        tl.store(logsumexps + query.to(tl.int64) * s.heads + head, max_logit + tl.log2(weight_sum), writes)


@triton.jit
def _weights_and_grads(
    own: Side,
    other: Side,
    logsumexp: tl.tensor,
    visible: tl.tensor,
    dropped: tl.tensor,
    scale: tl.tensor,
    s: tl.constexpr,
) -> tl.tuple:
    """The softmax's weights and their gradients, as [own rows, other rows]. `dropped` is dropout's factor."""
    weights = tl.exp2(_dot_rows(own.for_logits, other.for_logits, s) * (scale * LOG2_E) - logsumexp)
    weights = tl.where(visible, weights, 0.0)
    grad_weights = _dot_rows(own.for_grad_weights, other.for_grad_weights, s) * dropped
    return weights, tl.where(visible, grad_weights, 0.0)


@triton.jit
def query_grad_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, seed: tl.tensor,
    grad_output: tl.tensor, logsumexps: tl.tensor, deltas: tl.tensor, grad_q: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    queries: tl.tensor, keys: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_q`, and `deltas` for `key_grad_kernel`. A first pass over the keys finds delta."""
    head, query, exists, column = _locate(queries, s)
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    partners = _partners(query, exists, q_offsets, k_offsets, groups, keys)
    query_side = Side(_rows(q, q_strides, head, query, exists), _dense_rows(grad_output, head, query, exists, s))
    query_offset = query.to(tl.int64) * s.heads + head
    logsumexp = tl.load(logsumexps + query_offset, exists, other=0.0)
    delta = tl.zeros((s.tile, 1), tl.float32)
    query_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    for knows_delta in tl.static_range(2):
        for start in range(partners.tile_first, partners.tile_end, s.tile):
            key_down = start + tl.arange(0, s.tile)[:, None]
            key_across = start + tl.arange(0, s.tile)[None, :]
            key_exists = key_down < partners.tile_end
            key_rows = _rows(k, k_strides, head, key_down, key_exists)
            visible = _same_group(partners, key_across)
            key_side = Side(key_rows, _rows(v, v_strides, head, key_down, key_exists))
            dropped = _weight_dropout(dropout, head, query, key_across, s)
            weights, grad_weights = _weights_and_grads(query_side, key_side, logsumexp, visible, dropped, scale, s)
            if knows_delta:
                grad_logits = weights * (grad_weights - delta)
                query_sums += dot(grad_logits, _finite(load_rows(key_rows, column, s.head_dim)), s)
            else:
                delta += tl.sum(weights * grad_weights, 1, keep_dims=True)
    _store(_dense_rows(grad_q, head, query, exists, s), column, query_sums * scale, s)
    tl.store(deltas + query_offset, delta, exists & (tl.program_id(0) % s.chunks == 0))


@triton.jit
def key_grad_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, seed: tl.tensor,
    grad_output: tl.tensor, logsumexps: tl.tensor, deltas: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    queries: tl.tensor, keys: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_k` and `grad_v`. Here a program's rows are keys, and it walks over their queries."""
    head, key, exists, column = _locate(keys, s)
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    partners = _partners(key, exists, k_offsets, q_offsets, groups, queries)
    key_side = Side(_rows(k, k_strides, head, key, exists), _rows(v, v_strides, head, key, exists))
    key_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    value_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    for start in range(partners.tile_first, partners.tile_end, s.tile):
        query_down = start + tl.arange(0, s.tile)[:, None]
        query_across = start + tl.arange(0, s.tile)[None, :]
        query_rows = _rows(q, q_strides, head, query_down, query_down < partners.tile_end)
        grad_rows = _dense_rows(grad_output, head, query_down, query_down < partners.tile_end, s)
        query_offset = query_across.to(tl.int64) * s.heads + head
        logsumexp = tl.load(logsumexps + query_offset, query_across < partners.tile_end, other=0.0)
        delta = tl.load(deltas + query_offset, query_across < partners.tile_end, other=0.0)
        visible = _same_group(partners, query_across)
        dropped = _weight_dropout(dropout, head, query_across, key, s)
        query_side = Side(query_rows, grad_rows)
        weights, grad_weights = _weights_and_grads(key_side, query_side, logsumexp, visible, dropped, scale, s)
        grad_logits = tl.where(visible, weights * (grad_weights - delta), 0.0)
        key_sums += dot(grad_logits, _finite(load_rows(query_rows, column, s.head_dim)), s)
        # Delta is NaN if the query's gradient was not finite, and so passes that on within the group.
        weights = tl.where(visible, weights * dropped + delta * 0.0, 0.0)
        value_sums += dot(weights, _finite(load_rows(grad_rows, column, s.head_dim)), s)
    _store(_dense_rows(grad_k, head, key, exists, s), column, key_sums * scale, s)
    _store(_dense_rows(grad_v, head, key, exists, s), column, value_sums, s)
