"""Slot attention's Triton kernels over positions.

    shares[p, n]  = softmax over slots n of scale * k[p] . q[n]
    weights[p, n] = shares[p, n] + weight_epsilon
    out[n]        = sum_p weights[p, n] v[p] / (sum_p weights[p, n] + total_epsilon)

A program takes a span of one sample's positions, a tile at a time, and leaves a partial sum for each slot.
`triton_sums.py` adds those up. Slots are never the rows of a matmul's result, since warps share out the rows.

Wide rows do not fit in registers. So a tile is read twice, a chunk of columns at a time: once for its softmax, and
again, from cache, for the sums. Rows of a single chunk are read once. If there are too few spans to fill the GPU,
several programs take each span. They all compute its softmax, and share out the chunks of the second reading.

With `s.normed`, k and v are the layer norm of the features. The kernels only centre these. The rest of the norm is
linear, so its rstd is applied to the [P, N] weights, and its weight and bias to the N queries and results.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.slot.triton_fold import Folded, fold_gradient, fold_norm
from statm_kernels.ops.slot.triton_sums import inverse_of_total
from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, Rows, dot, load_rows


class Span(NamedTuple):
    """One program's work."""

    sample: tl.tensor
    first: tl.tensor  # position
    end: tl.tensor
    first_chunk: tl.tensor  # of those that it writes
    end_chunk: tl.tensor
    active: tl.tensor  # [slots]: those that compete
    sums: Rows  # its rows of `partial_sums`, one for each slot


class SlotRows(NamedTuple):
    """A folded row for each slot; see `triton_fold.py`. `_factors` reads them."""

    factors: tl.tensor | Rows  # [slots, chunk] if that is the whole row, and otherwise where they are
    offsets: tl.tensor  # [1, slots]


class PositionTile(NamedTuple):
    """What `_read_tile` finds for `s.tile` positions."""

    first_keys: tl.tensor  # [positions, chunk]; `_keys` gives any chunk
    key_rows: Rows
    mean: tl.tensor  # [positions, 1], if `s.normed`
    rstd: tl.tensor  # [positions, 1]; 1 unless `s.normed`
    key_dots: tl.tensor  # [positions, slots]: standardised keys . the queries' factors
    value_dots: tl.tensor  # the same of values and the output's gradient; zeros in the forward pass


@triton.jit
def _locate(
    partial_sums: tl.tensor, slot_mask: tl.tensor, mask_stride: tl.tensor,
    positions: tl.tensor, span_size: tl.tensor, own_chunks: tl.tensor,
    s: tl.constexpr,
) -> Span:  # fmt: skip
    parts = 1 if s.chunks == 1 else tl.cdiv(s.chunks, own_chunks)
    first_chunk = tl.program_id(0) % parts * own_chunks
    end_chunk = tl.minimum(first_chunk + own_chunks, s.chunks)
    index = tl.program_id(0) // parts  # among the spans of all samples
    spans = tl.cdiv(positions, span_size)
    sample = (index // spans).to(tl.int64)
    first = index % spans * span_size
    slot = tl.arange(0, s.padded_slots)
    active = slot < s.slots
    if s.has_slot_mask:
        shown = tl.load(slot_mask + sample * mask_stride + slot[:, None], active[:, None], other=0)
        # Triton lays out a matmul's operands for the narrowest load that leads to them. Laid out for bytes they have
        # bank conflicts, so a reduction hides this load.
        active = tl.max(shown.to(tl.int32), 1) != 0
    own_sums = partial_sums + index.to(tl.int64) * (s.slots * s.pitch)
    sums = Rows(own_sums + slot[:, None] * s.pitch, slot[:, None] < s.slots)
    return Span(sample, first, tl.minimum(first + span_size, positions), first_chunk, end_chunk, active, sums)


@triton.jit
def _columns(chunk: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return chunk * s.chunk + tl.arange(0, s.chunk)[None, :]


@triton.jit
def _rows(pointer: tl.tensor, strides: tl.tuple, sample: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Rows:
    sample_stride, row_stride = strides
    return Rows(pointer + sample * sample_stride + row * row_stride, exists)


@triton.jit
def _shifted(x: tl.tensor, shift: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`x - shift`, in which the padding of the last chunk stays zero."""
    x = x.to(tl.float32) - shift
    if s.width % s.chunk != 0:
        x = tl.where(column < s.width, x, 0.0)
    return x


@triton.jit
def _thread_sums(x: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Add up the neighbours in a row that one thread has loaded. Sums across threads can wait for the row's end."""
    return tl.sum(tl.reshape(x, (s.tile, s.chunk // s.vector, s.vector)), 2)


@triton.jit
def _prefolded(
    factors: tl.tensor, offsets: tl.tensor, span: Span, is_gradient: tl.constexpr, s: tl.constexpr
) -> SlotRows:
    """What `fold_kernel` has written."""
    index = 2 * (span.sample * s.slots + tl.arange(0, s.padded_slots)) + is_gradient
    rows = Rows(factors + index[:, None] * s.pitch, span.active[:, None])
    return SlotRows(rows, tl.load(offsets + index, span.active, other=0.0)[None, :])


@triton.jit
def _held(folded: Folded, s: tl.constexpr) -> SlotRows:
    return SlotRows(folded.factors.to(s.operand), tl.trans(folded.offsets))


@triton.jit
def _queries(
    q: tl.tensor, q_strides: tl.tuple, norm_weight: tl.tensor, norm_bias: tl.tensor,
    factors: tl.tensor, offsets: tl.tensor, span: Span,
    s: tl.constexpr,
) -> SlotRows:  # fmt: skip
    rows = _rows(q, q_strides, span.sample, tl.arange(0, s.padded_slots)[:, None], span.active[:, None])
    if s.prefolded:
        queries = _prefolded(factors, offsets, span, is_gradient=0, s=s)
    elif s.chunks == 1:
        queries = _held(fold_norm(rows, norm_weight, norm_bias, _columns(0, s), s), s)
    else:  # there is no norm to fold
        queries = SlotRows(rows, tl.zeros((1, s.padded_slots), tl.float32))
    return queries


@triton.jit
def _factors(rows: SlotRows, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """[slots, chunk]."""
    return rows.factors if s.chunks == 1 else load_rows(rows.factors, column, s.width)


@triton.jit
def _load_keys(rows: Rows, shift: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    x = load_rows(rows, column, s.width)
    if s.normed:
        x = _shifted(x, shift, column, s)
    return x


@triton.jit
def _keys(tile: PositionTile, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """[positions, chunk], centred if `s.normed`."""
    keys = tile.first_keys if s.chunks == 1 else _load_keys(tile.key_rows, tile.mean, column, s)
    return keys.to(s.operand)


@triton.jit
def _read_tile(
    key_rows: Rows, value_rows: Rows, queries: SlotRows, grad_means: SlotRows, norm_eps: tl.tensor, s: tl.constexpr
) -> PositionTile:
    """Read a tile of positions across all chunks. `grad_means` is None in the forward pass.

    A row's mean is not known until its end, so the mean of its first chunk stands in. That is near enough to keep the
    digits of features far from zero, and the centred factors ignore what is left.
    """
    first_keys = load_rows(key_rows, _columns(0, s), s.width)
    shift = tl.zeros((s.tile, 1), tl.float32)
    if s.normed:
        shift = tl.sum(first_keys.to(tl.float32), 1, keep_dims=True) * (1 / min(s.chunk, s.width))
        first_keys = _shifted(first_keys, shift, _columns(0, s), s)
    sums = tl.zeros((s.tile, s.chunk // s.vector), tl.float32)
    squares = tl.zeros((s.tile, s.chunk // s.vector), tl.float32)
    key_dots = tl.zeros((s.tile, s.padded_slots), tl.float32)
    value_dots = tl.zeros((s.tile, s.padded_slots), tl.float32)
    for chunk in tl.range(s.chunks, num_stages=s.chunk_stages):
        column = _columns(chunk, s)
        keys = first_keys if s.chunks == 1 else _load_keys(key_rows, shift, column, s)
        if s.normed:
            squares += _thread_sums(keys * keys, s)
            if s.chunks > 1:
                sums += _thread_sums(keys, s)
        key_dots += dot(keys, tl.trans(_factors(queries, column, s)), s)
        if grad_means is not None:
            values = keys if s.tied else load_rows(value_rows, column, s.width)
            value_dots += dot(values, tl.trans(_factors(grad_means, column, s)), s)
    rest_of_mean = 0.0 if s.chunks == 1 else tl.sum(sums, 1, keep_dims=True) * (1 / s.width)
    rstd = tl.full((s.tile, 1), 1.0, tl.float32)
    if s.normed:
        variance = tl.maximum(tl.sum(squares, 1, keep_dims=True) * (1 / s.width) - rest_of_mean * rest_of_mean, 0.0)
        rstd = tl.where(key_rows.exist, tl.rsqrt(variance + norm_eps), 0.0)
    return PositionTile(first_keys, key_rows, shift + rest_of_mean, rstd, key_dots * rstd, value_dots * rstd)


@triton.jit
def _softmax_over_slots(dots: tl.tensor, active: tl.tensor, exists: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Tiles are [positions, slots], so that the softmax stays within a warp."""
    logits = tl.where(active[None, :], dots * (scale * LOG2_E), float("-inf"))
    shares = tl.exp2(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), LOWEST))
    return shares * tl.where(exists, 1 / tl.maximum(tl.sum(shares, 1, keep_dims=True), 1.0), 0.0)


@triton.jit
def _add_to_sums(
    held: tl.tensor, terms: tl.tensor, span: Span, start: tl.tensor, column: tl.tensor, s: tl.constexpr
) -> tl.tensor:
    """Add `terms`, [chunk, slots], of the tile at `start`. A single chunk's sums are `held`, and others' in memory."""
    if s.chunks == 1:
        held += terms
    else:
        cells = span.sums.pointers + column
        inside = span.sums.exist & (column < s.width)
        tl.store(cells, tl.load(cells, inside & (start > span.first), other=0.0) + tl.trans(terms), inside)
    return held


@triton.jit
def _add_to_totals(totals: tl.tensor, terms: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Add `terms`, [positions, slots]. Narrow rows put off the sum across warps; wide ones need the registers."""
    return totals + (terms if s.chunks == 1 else tl.sum(terms, 0, keep_dims=True))


@triton.jit
def _finish_sums(held: tl.tensor, totals: tl.tensor, span: Span, s: tl.constexpr) -> None:
    """Store what `_add_to_sums` has held, and after each row its total."""
    if s.chunks == 1:
        column = _columns(0, s)
        tl.store(span.sums.pointers + column, tl.trans(held), span.sums.exist & (column < s.width))
    tl.store(span.sums.pointers + s.width, tl.sum(totals, 0)[:, None], span.sums.exist & (span.first_chunk == 0))


@triton.jit
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    masks: tl.tensor, factors: tl.tensor, offsets: tl.tensor, partial_sums: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span_size: tl.tensor, own_chunks: tl.tensor,
    scale: tl.tensor, weight_epsilon: tl.tensor, total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write the shares to `masks`, and to `partial_sums` the weighted sums of values and the total weights."""
    span = _locate(partial_sums, slot_mask, mask_stride, positions, span_size, own_chunks, s)
    slot = tl.arange(0, s.padded_slots)
    queries = _queries(q, q_strides, norm_weight, norm_bias, factors, offsets, span, s)
    sums = tl.zeros((s.chunk, s.padded_slots), tl.float32)
    totals = tl.zeros((s.tile if s.chunks == 1 else 1, s.padded_slots), tl.float32)
    for start in tl.range(span.first, span.end, s.tile, num_stages=s.tile_stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < span.end
        key_rows = _rows(k, k_strides, span.sample, position, exists)
        value_rows = _rows(v, v_strides, span.sample, position, exists)
        tile = _read_tile(key_rows, value_rows, queries, grad_means=None, norm_eps=norm_eps, s=s)
        shares = _softmax_over_slots(tile.key_dots + queries.offsets, span.active, exists, scale)
        if s.returns_masks:
            offset = (span.sample * s.slots + slot[None, :]) * positions + position
            tl.store(masks + offset, shares, exists & (slot[None, :] < s.slots) & (span.first_chunk == 0))
        weights = tl.where(exists & span.active[None, :], shares + weight_epsilon, 0.0)
        totals = _add_to_totals(totals, weights, s)
        weights *= tile.rstd
        for chunk in tl.range(1 if s.chunks == 1 else span.end_chunk - span.first_chunk, num_stages=s.chunk_stages):
            column = _columns(span.first_chunk + chunk, s)
            values = _keys(tile, column, s) if s.tied else load_rows(value_rows, column, s.width)
            sums = _add_to_sums(sums, dot(tl.trans(values), weights, s), span, start, column, s)
        if s.chunks > 1:
            tl.debug_barrier()  # the next tile reads these sums
    _finish_sums(sums, totals, span, s)


@triton.jit
def backward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    grad_output: tl.tensor, grad_masks: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    saved: tl.tensor, factors: tl.tensor, offsets: tl.tensor, partial_sums: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span_size: tl.tensor, own_chunks: tl.tensor,
    scale: tl.tensor, weight_epsilon: tl.tensor, total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_k` and `grad_v`, and to `partial_sums` the gradients of the queries' factors and offsets."""
    span = _locate(partial_sums, slot_mask, mask_stride, positions, span_size, own_chunks, s)
    active = span.active
    slot = tl.arange(0, s.padded_slots)
    row = span.sample * s.slots + slot
    queries = _queries(q, q_strides, norm_weight, norm_bias, factors, offsets, span, s)
    if s.prefolded:
        grad_means = _prefolded(factors, offsets, span, is_gradient=1, s=s)
    else:
        folded = fold_gradient(
            grad_output, saved, row[:, None], active[:, None], norm_weight, norm_bias, total_epsilon, _columns(0, s), s
        )
        grad_means = _held(folded, s)
    # The division by the total comes last, in float32, since a slot that won nothing has a tiny one.
    total = tl.load(saved + row * s.pitch + s.width, active, other=1.0)
    inverse_total = inverse_of_total(total, total_epsilon)[None, :]
    grad_factors = tl.zeros((s.chunk, s.padded_slots), tl.float32)
    grad_offsets = tl.zeros((s.tile if s.chunks == 1 else 1, s.padded_slots), tl.float32)

    for start in tl.range(span.first, span.end, s.tile, num_stages=s.tile_stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < span.end
        key_rows = _rows(k, k_strides, span.sample, position, exists)
        value_rows = _rows(v, v_strides, span.sample, position, exists)
        tile = _read_tile(key_rows, value_rows, queries, grad_means, norm_eps, s)
        shares = _softmax_over_slots(tile.key_dots + queries.offsets, active, exists, scale)
        grad_shares = (tile.value_dots + grad_means.offsets) * inverse_total
        if s.returns_masks:
            mask_cells = grad_masks + row[None, :] * positions + position
            grad_shares += tl.load(mask_cells, exists & active[None, :], other=0.0)
        grad_logits = shares * (grad_shares - tl.sum(shares * grad_shares, 1, keep_dims=True)) * scale
        weights = tl.where(exists & active[None, :], (shares + weight_epsilon) * inverse_total, 0.0)
        if s.normed:
            grad_offsets = _add_to_totals(grad_offsets, grad_logits, s)
            grad_logits *= tile.rstd
            weights *= tile.rstd
            # The norm's gradient has no component along the centred keys.
            along_keys = tl.sum(grad_logits * tile.key_dots + weights * tile.value_dots, 1, keep_dims=True)
            along_keys *= tile.rstd * (1 / s.width)

        for chunk in tl.range(1 if s.chunks == 1 else span.end_chunk - span.first_chunk, num_stages=s.chunk_stages):
            column = _columns(span.first_chunk + chunk, s)
            keys = _keys(tile, column, s)
            grad_factors = _add_to_sums(grad_factors, dot(tl.trans(keys), grad_logits, s), span, start, column, s)
            offset = (span.sample * positions + position) * s.width + column
            inside = exists & (column < s.width)
            grad_keys = dot(grad_logits, _factors(queries, column, s), s)
            if s.normed:
                grad_keys += keys * -along_keys
            grad_values = dot(weights, _factors(grad_means, column, s), s)
            if s.tied:
                grad_keys += grad_values
            else:
                tl.store(grad_v + offset, grad_values, inside)
            tl.store(grad_k + offset, grad_keys, inside)
        if s.chunks > 1:
            tl.debug_barrier()  # the next tile reads these sums
    _finish_sums(grad_factors, grad_offsets, span, s)
