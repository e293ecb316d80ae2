"""Ragged attention's backward kernels. The maths is FlashAttention's, over the steps of `triton_tiles.py`.

    weights = exp(logits - logsumexp)        grad_weights = grad_output @ v.T * dropout
    delta = sum(weights * grad_weights)      grad_logits = weights * (grad_weights - delta)
    grad_q = grad_logits @ k * scale         grad_k = grad_logits.T @ q * scale
    grad_v = (weights * dropout).T @ grad_output

`delta_kernel` does all that needs whole rows, and keeps the weights and their gradients for each group's first keys.
`backward_kernel` then has a program for each chunk of columns of a tile of queries, or of keys. It reads what was
kept, or, if the tile has a larger group, computes it again.

With `s.holds_rows`, `delta_kernel` writes grad_q too, which saves a walk. Delta is a weighted mean, so the mean
so far stands in for it, and the sum is corrected whenever that moves, as in Welford's variance.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.ragged.triton_tiles import (
    Groups,
    Partners,
    Step,
    Tile,
    clamp_offset,
    dense_rows,
    dot_rows,
    finite,
    hold,
    is_spare,
    load_chunk,
    locate,
    row_number,
    step_after,
    store_chunk,
    strided_rows,
    tile_count,
    weight_dropout,
)
from statm_kernels.runtime.triton_common import LOG2_E, Dropout, Rows, dot

_NEGLIGIBLE_WEIGHT = tl.constexpr(1e-20)


class Call(NamedTuple):
    """What both kernels are given."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    q_strides: tl.tuple
    k_strides: tl.tuple
    v_strides: tl.tuple
    grad_output: tl.tensor
    logsumexps: tl.tensor  # [queries, H], in base 2
    deltas: tl.tensor  # [queries, H]
    kept: tl.tensor  # [queries, H, 2, kept_keys]: weights, then their gradients
    scale: tl.tensor
    dropout: Dropout


class Side(NamedTuple):
    """Some queries with the output's gradient, or some keys with their values."""

    for_logits: Rows
    for_grad_weights: Rows


class QueryGrad(NamedTuple):
    """Sums over the keys so far, for `s.holds_rows`."""

    weight: tl.tensor  # [tile, 1]
    delta: tl.tensor  # [tile, 1]: the weighted mean of grad_weights
    weighted_keys: tl.tensor  # [tile, chunk]
    grad: tl.tensor  # [tile, chunk]: grad_q / scale, for that delta


@triton.jit
def _query_side(call: Call, head: tl.tensor, query: tl.tensor, exists: tl.tensor, s: tl.constexpr) -> Side:
    queries = strided_rows(call.q, call.q_strides, head, query, exists)
    return Side(queries, dense_rows(call.grad_output, head, query, exists, s))


@triton.jit
def _key_side(call: Call, head: tl.tensor, key: tl.tensor, exists: tl.tensor) -> Side:
    keys = strided_rows(call.k, call.k_strides, head, key, exists)
    return Side(keys, strided_rows(call.v, call.v_strides, head, key, exists))


@triton.jit
def _held(own: Side, s: tl.constexpr) -> Side:
    return Side(hold(own.for_logits, s), hold(own.for_grad_weights, s))


@triton.jit
def _compute_weights(
    call: Call, own: Side, other: Side, logsumexp: tl.tensor, dropped: tl.tensor, step: Step, s: tl.constexpr
) -> tl.tuple:
    """The weights and their gradients, each [tile, step]. `dropped` is dropout's factor."""
    weights = tl.exp2(dot_rows(own.for_logits, other.for_logits, s) * (call.scale * LOG2_E) - logsumexp)
    grad_weights = dot_rows(own.for_grad_weights, other.for_grad_weights, s) * dropped
    if not s.by_group:
        grad_weights = tl.where(step.visible, grad_weights, 0.0)
    return tl.where(step.visible, weights, 0.0), grad_weights


@triton.jit
def _kept_cells(call: Call, query_number: tl.tensor, place: tl.tensor, step: Step, s: tl.constexpr) -> tl.tuple:
    """Pointers to the kept weights, and which exist, each [tile, step]. `place` numbers a key within its group."""
    return call.kept + query_number * (2 * s.kept_keys) + place, step.visible & (place < s.kept_keys)


@triton.jit
def _load_weights(call: Call, query_number: tl.tensor, place: tl.tensor, step: Step, s: tl.constexpr) -> tl.tuple:
    """What `_compute_weights` gave in `delta_kernel`."""
    cells, exist = _kept_cells(call, query_number, place, step, s)
    return tl.load(cells, exist, other=0.0), tl.load(cells + s.kept_keys, exist, other=0.0)


@triton.jit
def _add_keys(
    sums: QueryGrad, delta_sum: tl.tensor, weights: tl.tensor, grad_weights: tl.tensor, keys: tl.tensor, s: tl.constexpr
) -> QueryGrad:
    """Add one step. `delta_sum` is that of weights * grad_weights, this step included."""
    weight = sums.weight + tl.sum(weights, 1, keep_dims=True)
    delta = delta_sum / tl.maximum(weight, _NEGLIGIBLE_WEIGHT)
    grad = sums.grad - (delta - sums.delta) * sums.weighted_keys + dot(weights * (grad_weights - delta), keys, s)
    return QueryGrad(weight, delta, sums.weighted_keys + dot(weights, keys, s), grad)


@triton.jit
def delta_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, seed: tl.tensor,
    grad_output: tl.tensor, logsumexps: tl.tensor, deltas: tl.tensor, kept: tl.tensor, grad_q: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    queries: tl.tensor, keys: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `deltas` and `kept`, and with `s.holds_rows` also `grad_q`."""
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    call = Call(q, k, v, q_strides, k_strides, v_strides, grad_output, logsumexps, deltas, kept, scale, dropout)
    tile, partners = locate(tl.program_id(0), Groups(q_offsets, queries), Groups(k_offsets, keys), groups, s)
    if is_spare(partners, s):
        return
    query_number = row_number(tile.head, tile.row, s)
    logsumexp = tl.load(logsumexps + query_number, tile.exists, other=0.0)
    own = _held(_query_side(call, tile.head, tile.row, tile.exists, s), s)
    delta = tl.zeros((s.tile, 1), tl.float32)
    zeros = tl.zeros((s.tile, s.chunk), tl.float32)
    sums = QueryGrad(weight=delta, delta=delta, weighted_keys=zeros, grad=zeros)
    length = partners.tile_end - partners.tile_first
    for walked in tl.range(0, length, s.step, num_stages=s.walk_stages, disable_licm=not s.holds_rows):
        step = step_after(walked, partners, s)
        other = _key_side(call, tile.head, step.down, step.exists)
        dropped = weight_dropout(dropout, tile.head, tile.row, step.across, s)
        weights, grad_weights = _compute_weights(call, own, other, logsumexp, dropped, step, s)
        delta += tl.sum(weights * grad_weights, 1, keep_dims=True)
        if s.holds_rows:
            key_rows = finite(load_chunk(other.for_logits, 0, s), s)
            sums = _add_keys(sums, delta, weights, grad_weights, key_rows, s)
        if s.kept_keys:
            cells, exist = _kept_cells(call, query_number, step.across - partners.first, step, s)
            tl.store(cells, weights, exist)
            tl.store(cells + s.kept_keys, grad_weights, exist)
    tl.store(deltas + query_number, delta, tile.exists)
    if s.holds_rows:
        grad_rows = dense_rows(grad_q, tile.head, tile.row, tile.exists, s)
        store_chunk(grad_rows, 0, sums.grad * scale, s)


@triton.jit
def _write_query_grad(
    call: Call, tile: Tile, partners: Partners, grad_q: tl.tensor, all_kept: tl.constexpr, s: tl.constexpr
) -> None:
    head, query, exists, column = tile
    query_number = row_number(head, query, s)
    logsumexp = tl.load(call.logsumexps + query_number, exists, other=0.0)
    delta = tl.load(call.deltas + query_number, exists, other=0.0)
    own = _held(_query_side(call, head, query, exists, s), s)
    query_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    length = partners.tile_end - partners.tile_first
    for walked in tl.range(0, length, s.step, num_stages=s.walk_stages, disable_licm=not s.holds_rows):
        step = step_after(walked, partners, s)
        other = _key_side(call, head, step.down, step.exists)
        if all_kept:
            weights, grad_weights = _load_weights(call, query_number, step.across - partners.first, step, s)
        else:
            dropped = weight_dropout(call.dropout, head, query, step.across, s)
            weights, grad_weights = _compute_weights(call, own, other, logsumexp, dropped, step, s)
        keys = load_chunk(other.for_logits, column, s)
        query_sums += dot(weights * (grad_weights - delta), finite(keys, s), s)
    store_chunk(dense_rows(grad_q, head, query, exists, s), column, query_sums * call.scale, s)


@triton.jit
def _write_key_grads(
    call: Call, tile: Tile, partners: Partners, place: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    all_kept: tl.constexpr, s: tl.constexpr,
) -> None:  # fmt: skip
    """`place`, [tile, 1], numbers each key within its group."""
    head, key, exists, column = tile
    own = _held(_key_side(call, head, key, exists), s)
    key_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    value_sums = tl.zeros((s.tile, s.chunk), tl.float32)
    length = partners.tile_end - partners.tile_first
    for walked in tl.range(0, length, s.step, num_stages=s.walk_stages, disable_licm=not s.holds_rows):
        step = step_after(walked, partners, s)
        other = _query_side(call, head, step.down, step.exists, s)
        query_number = row_number(head, step.across, s)
        delta = tl.load(call.deltas + query_number, step.across < partners.tile_end, other=0.0)
        dropped = weight_dropout(call.dropout, head, step.across, key, s)
        if all_kept:
            weights, grad_weights = _load_weights(call, query_number, place, step, s)
        else:
            logsumexp = tl.load(call.logsumexps + query_number, step.across < partners.tile_end, other=0.0)
            weights, grad_weights = _compute_weights(call, own, other, logsumexp, dropped, step, s)
        queries = load_chunk(other.for_logits, column, s)
        grad_outputs = load_chunk(other.for_grad_weights, column, s)
        dropped_weights = weights * dropped
        if not s.by_group:
            # Delta is NaN if the query's gradient was not finite, and passes that on, but only within the group.
            # Asking `step.visible` here would crash Triton, which cannot put a mask in a matmul's layout.
            delta = tl.where(weights == 0, 0.0, delta)
            dropped_weights += delta * 0.0
        key_sums += dot(weights * (grad_weights - delta), finite(queries, s), s)
        value_sums += dot(dropped_weights, finite(grad_outputs, s), s)
    store_chunk(dense_rows(grad_k, head, key, exists, s), column, key_sums * call.scale, s)
    store_chunk(dense_rows(grad_v, head, key, exists, s), column, value_sums, s)


@triton.jit
def backward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_offsets: tl.tensor, k_offsets: tl.tensor, seed: tl.tensor,
    grad_output: tl.tensor, logsumexps: tl.tensor, deltas: tl.tensor, kept: tl.tensor,
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    queries: tl.tensor, keys: tl.tensor, groups: tl.tensor,
    scale: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients. The keys' programs come first, as they take longer."""
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    call = Call(q, k, v, q_strides, k_strides, v_strides, grad_output, logsumexps, deltas, kept, scale, dropout)
    # Each case has a loop of its own, so that computing the weights takes no registers from reading them.
    query_groups = Groups(q_offsets, queries)
    key_groups = Groups(k_offsets, keys)
    key_programs = tile_count(keys, groups, s) * s.heads * s.spans
    if s.holds_rows or tl.program_id(0) < key_programs:
        tile, partners = locate(tl.program_id(0), key_groups, query_groups, groups, s)
        if is_spare(partners, s):
            return
        place = tile.row - clamp_offset(tl.load(k_offsets + partners.group), tile.row)
        if s.kept_keys > 0 and tl.max(tl.where(tile.exists, place, 0)) < s.kept_keys:
            _write_key_grads(call, tile, partners, place, grad_k, grad_v, all_kept=True, s=s)
        else:
            _write_key_grads(call, tile, partners, place, grad_k, grad_v, all_kept=False, s=s)
    else:
        tile, partners = locate(tl.program_id(0) - key_programs, query_groups, key_groups, groups, s)
        if s.kept_keys > 0 and tl.max(partners.end - partners.first) <= s.kept_keys:
            _write_query_grad(call, tile, partners, grad_q, all_kept=True, s=s)
        else:
            _write_query_grad(call, tile, partners, grad_q, all_kept=False, s=s)
