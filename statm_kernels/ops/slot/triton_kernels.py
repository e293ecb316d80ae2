"""The Triton kernels of slot attention.

    shares[p, n]  = softmax over slots n of scale * k[p] . q[n]
    weights[p, n] = shares[p, n] + weight_epsilon
    out[n]        = sum_p weights[p, n] v[p] / (sum_p weights[p, n] + total_epsilon)

A program takes a span of one sample's positions and a chunk of the columns. Wider rows would not fit in registers, so
each chunk's program works out the softmax for itself, from cache. A second, small kernel adds up the programs' results
in a fixed order.

With `s.normed`, k and v are the layer norm of the features. The kernels only standardise these: the norm's weight and
bias are linear, so they are applied to the N queries and results, and never to the P positions.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, Rows, dot, load_rows, load_vector


class Span(NamedTuple):
    """One program's work."""

    number: tl.tensor  # among the spans of all samples
    sample: tl.tensor
    first: tl.tensor  # position
    end: tl.tensor
    column: tl.tensor  # [1, chunk]
    active: tl.tensor  # [slots]: those that compete


class FoldedRows(NamedTuple):
    """A row for each slot, with the norm folded in: row . norm(x) = factors . standardised(x) + offset."""

    factors: tl.tensor  # [slots, chunk], the program's own chunk; `_factors` gives the others
    offsets: tl.tensor  # [1, slots]
    rows: Rows
    mean: tl.tensor  # [slots, 1], of row * norm_weight
    norm_weight: tl.tensor


class PositionTile(NamedTuple):
    """What `_read_tile` finds for `s.tile` positions."""

    keys: tl.tensor  # [positions, chunk], standardised if `s.normed`
    rstd: tl.tensor  # [positions, 1]
    key_dots: tl.tensor  # [positions, slots]: keys . the queries' factors, over all columns
    value_dots: tl.tensor  # the same of values and the output's gradient; zeros in the forward pass


@triton.jit
def _locate(
    slot_mask: tl.tensor, mask_stride: tl.tensor, positions: tl.tensor, span_size: tl.tensor, s: tl.constexpr
) -> Span:
    number = (tl.program_id(0) // s.chunks).to(tl.int64)
    spans = tl.cdiv(positions, span_size)
    sample = number // spans
    first = (number % spans).to(tl.int32) * span_size
    slot = tl.arange(0, s.padded_slots)
    active = slot < s.slots
    if s.has_slot_mask:
        active &= tl.load(slot_mask + sample * mask_stride + slot, active, other=0) != 0
    end = tl.minimum(first + span_size, positions)
    return Span(number, sample, first, end, _columns(tl.program_id(0) % s.chunks, s), active)


@triton.jit
def _columns(chunk: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return chunk * s.chunk + tl.arange(0, s.chunk)[None, :]


@triton.jit
def _rows(pointer: tl.tensor, strides: tl.tuple, sample: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Rows:
    sample_stride, row_stride = strides
    return Rows(pointer + sample * sample_stride + row * row_stride, exists)


@triton.jit
def _fold_norm(
    rows: Rows, norm_weight: tl.tensor, norm_bias: tl.tensor, own_column: tl.tensor, s: tl.constexpr
) -> FoldedRows:
    """A standardised x sums to 0, so the factors may be centred. The gradient through them then needs no centring."""
    mean = tl.zeros((s.padded_slots, 1), tl.float32)
    offsets = tl.zeros((s.padded_slots, 1), tl.float32)
    if s.normed:
        for chunk in range(s.chunks):
            column = _columns(chunk, s)
            x = load_rows(rows, column, s.width)
            mean += tl.sum(x * load_vector(norm_weight, column, s.width), 1, keep_dims=True) / s.width
            offsets += tl.sum(x * load_vector(norm_bias, column, s.width), 1, keep_dims=True)
    factors = _load_factors(rows, norm_weight, mean, own_column, s)
    return FoldedRows(factors, tl.trans(offsets), rows, mean, norm_weight)


@triton.jit
def _load_factors(rows: Rows, norm_weight: tl.tensor, mean: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    x = load_rows(rows, column, s.width)
    if s.normed:
        x = tl.where(column < s.width, x * load_vector(norm_weight, column, s.width) - mean, 0.0)
    return x


@triton.jit
def _factors(folded: FoldedRows, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return _load_factors(folded.rows, folded.norm_weight, folded.mean, column, s)


@triton.jit
def _centred(rows: Rows, mean: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    x = load_rows(rows, column, s.width)
    if s.normed:
        x = tl.where(column < s.width, x - mean, 0.0)
    return x


@triton.jit
def _read_tile(
    key_rows: Rows,
    value_rows: Rows,
    own_column: tl.tensor,
    queries: FoldedRows,
    grad_means: FoldedRows,
    norm_eps: tl.tensor,
    s: tl.constexpr,
) -> PositionTile:
    """Read a tile of positions across all chunks. `grad_means` is None in the forward pass."""
    mean = tl.zeros((s.tile, 1), tl.float32)
    squares = tl.zeros((s.tile, 1), tl.float32)
    key_dots = tl.zeros((s.tile, s.padded_slots), tl.float32)
    value_dots = tl.zeros((s.tile, s.padded_slots), tl.float32)
    if s.normed:
        for chunk in range(s.chunks):
            features = load_rows(key_rows, _columns(chunk, s), s.width).to(tl.float32)
            mean += tl.sum(features, 1, keep_dims=True) * (1 / s.width)
    own_keys = _centred(key_rows, mean, own_column, s)
    for chunk in range(s.chunks):
        column = _columns(chunk, s)
        keys = own_keys if s.chunks == 1 else _centred(key_rows, mean, column, s)
        if s.normed:
            squares += tl.sum(keys * keys, 1, keep_dims=True)
        query_factors = queries.factors if s.chunks == 1 else _factors(queries, column, s)
        key_dots += dot(keys, tl.trans(query_factors), s)
        if grad_means is not None:
            values = keys if s.tied else load_rows(value_rows, column, s.width)
            grad_factors = grad_means.factors if s.chunks == 1 else _factors(grad_means, column, s)
            value_dots += dot(values, tl.trans(grad_factors), s)
    rstd = tl.where(key_rows.exist, tl.rsqrt(squares * (1 / s.width) + norm_eps), 0.0)
    if s.normed:
        own_keys *= rstd
        key_dots *= rstd
        value_dots *= rstd
    return PositionTile(own_keys, rstd, key_dots, value_dots)


@triton.jit
def _softmax_over_slots(dots: tl.tensor, active: tl.tensor, exists: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Tiles are [positions, slots], so that the softmax stays within a warp."""
    logits = tl.where(active[None, :], dots * (scale * LOG2_E), float("-inf"))
    shares = tl.exp2(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), LOWEST))
    return tl.where(exists, shares * (1 / tl.maximum(tl.sum(shares, 1, keep_dims=True), 1.0)), 0.0)


@triton.jit
def _inverse_total(total: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total + epsilon == 0, 1.0, total + epsilon)


@triton.jit
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    masks: tl.tensor, partial_sums: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span_size: tl.tensor,
    scale: tl.tensor, weight_epsilon: tl.tensor, total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write the shares to `masks`, and to `partial_sums`, [spans, N, E + 1], the weighted sums and total weights."""
    span = _locate(slot_mask, mask_stride, positions, span_size, s)
    column = span.column
    slot = tl.arange(0, s.padded_slots)
    is_first_chunk = tl.program_id(0) % s.chunks == 0  # it writes what all chunks have in common
    q_rows = _rows(q, q_strides, span.sample, slot[:, None], span.active[:, None])
    queries = _fold_norm(q_rows, norm_weight, norm_bias, column, s)
    sums = tl.zeros((s.chunk, s.padded_slots), tl.float32)
    totals = tl.zeros((s.tile, s.padded_slots), tl.float32)
    for start in tl.range(span.first, span.end, s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < span.end
        key_rows = _rows(k, k_strides, span.sample, position, exists)
        value_rows = _rows(v, v_strides, span.sample, position, exists)
        tile = _read_tile(key_rows, value_rows, column, queries, grad_means=None, norm_eps=norm_eps, s=s)
        shares = _softmax_over_slots(tile.key_dots + queries.offsets, span.active, exists, scale)
        if s.returns_masks:
            offset = (span.sample * s.slots + slot[None, :]) * positions + position
            tl.store(masks + offset, shares, exists & (slot[None, :] < s.slots) & is_first_chunk)
        weights = tl.where(exists & span.active[None, :], shares + weight_epsilon, 0.0)
        values = tile.keys if s.tied else load_rows(value_rows, column, s.width)
        sums += dot(tl.trans(values), weights, s)
        totals += weights
    row = partial_sums + (span.number * s.slots + slot) * (s.width + 1)
    tl.store(row[:, None] + column, tl.trans(sums), (slot[:, None] < s.slots) & (column < s.width))
    tl.store(row + s.width, tl.sum(totals, 0), (slot < s.slots) & is_first_chunk)


@triton.jit
def _sum_rows(
    first: tl.tensor, count: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Sum `count` rows that are `stride` apart from the pointer `first` on, `block` at a time."""
    total = tl.zeros((block, column.shape[1]), tl.float32)
    for start in range(0, count, block):
        row = start + tl.arange(0, block)[:, None].to(tl.int64)
        total += tl.load(first + row * stride + column, (row < count) & mask, other=0.0)
    return tl.sum(total, 0, keep_dims=True)


@triton.jit
def mean_kernel(
    out: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    partial_sums: tl.tensor,
    saved: tl.tensor,
    spans: tl.tensor,
    total_epsilon: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Add up one slot's spans. `saved` is [B, N, E + 1]: its mean before the norm's weight and bias, and its total."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, s.padded_width)[None, :]
    one_column = tl.zeros((1, 1), tl.int32)
    first = partial_sums + (row // s.slots * spans * s.slots + row % s.slots) * (s.width + 1)
    stride = s.slots * (s.width + 1)
    total = _sum_rows(first + s.width, spans, stride, one_column, one_column == 0, s.block)
    inverse_total = _inverse_total(total, total_epsilon)
    mean = _sum_rows(first, spans, stride, column, column < s.width, s.block) * inverse_total
    if s.training:
        tl.store(saved + row * (s.width + 1) + column, mean, column < s.width)
        tl.store(saved + row * (s.width + 1) + s.width + one_column, total)
    if s.normed:
        mean *= load_vector(norm_weight, column, s.width)
        mean += total * inverse_total * load_vector(norm_bias, column, s.width)
    tl.store(out + row * s.width + column, mean, column < s.width)


@triton.jit
def backward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    grad_output: tl.tensor, grad_masks: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    saved: tl.tensor, partial_sums: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span_size: tl.tensor,
    scale: tl.tensor, weight_epsilon: tl.tensor, total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_k`, `grad_v` and `partial_sums`, [spans, N + 2, E]: of the queries, the norm's weight, its bias."""
    span = _locate(slot_mask, mask_stride, positions, span_size, s)
    column = span.column
    active = span.active
    slot = tl.arange(0, s.padded_slots)
    row = span.sample * s.slots + slot
    q_rows = _rows(q, q_strides, span.sample, slot[:, None], active[:, None])
    grad_rows = Rows(grad_output + row[:, None] * s.width, active[:, None])
    mean_rows = Rows(saved + row[:, None] * (s.width + 1), active[:, None])
    total = tl.load(saved + row * (s.width + 1) + s.width, active, other=1.0)
    inverse_total = _inverse_total(total, total_epsilon)[None, :]
    queries = _fold_norm(q_rows, norm_weight, norm_bias, column, s)
    grad_means = _fold_norm(grad_rows, norm_weight, norm_bias, column, s)
    # The gradient of a weight is grad_mean . (value - mean) / total. The division comes last, in float32, since a slot
    # that won nothing has a tiny total.
    grad_offsets = grad_means.offsets * (total_epsilon * inverse_total)
    for chunk in range(s.chunks):
        some = _columns(chunk, s)
        grad_offsets -= tl.sum(_factors(grad_means, some, s) * load_rows(mean_rows, some, s.width), 1)[None, :]
    grad_factors = tl.zeros((s.chunk, s.padded_slots), tl.float32)
    grad_logit_sums = tl.zeros((s.tile, s.padded_slots), tl.float32)

    for start in tl.range(span.first, span.end, s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < span.end
        key_rows = _rows(k, k_strides, span.sample, position, exists)
        value_rows = _rows(v, v_strides, span.sample, position, exists)
        tile = _read_tile(key_rows, value_rows, column, queries, grad_means, norm_eps, s)
        shares = _softmax_over_slots(tile.key_dots + queries.offsets, active, exists, scale)
        grad_shares = (tile.value_dots + grad_offsets) * inverse_total
        if s.returns_masks:
            mask_cells = grad_masks + row[None, :] * positions + position
            grad_shares += tl.load(mask_cells, exists & active[None, :], other=0.0)
        grad_logits = shares * (grad_shares - tl.sum(shares * grad_shares, 1, keep_dims=True)) * scale
        weights = tl.where(exists & active[None, :], (shares + weight_epsilon) * inverse_total, 0.0)
        grad_factors += dot(tl.trans(tile.keys), grad_logits, s)

        offset = (span.sample * positions + position) * s.width + column
        inside = exists & (column < s.width)
        grad_keys = dot(grad_logits, queries.factors, s)
        grad_values = dot(weights, grad_means.factors, s)
        if s.tied:
            grad_keys += grad_values
        else:
            tl.store(grad_v + offset, grad_values, inside)
        if s.normed:
            grad_logit_sums += grad_logits
            along_keys = tl.sum(grad_logits * tile.key_dots + weights * tile.value_dots, 1, keep_dims=True)
            grad_keys = (grad_keys - tile.keys * (along_keys * (1 / s.width))) * tile.rstd
        tl.store(grad_k + offset, grad_keys, inside)

    own_sums = partial_sums + span.number * ((s.slots + 2) * s.width) + column
    grad_query = tl.trans(grad_factors)
    if s.normed:
        query = load_rows(q_rows, column, s.width)
        grad_offset = tl.sum(grad_logit_sums, 0)[:, None]
        # The means' share of the norm's gradients is the whole sample's, so its first span takes it.
        grad_mean = load_rows(Rows(grad_rows.pointers, grad_rows.exist & (span.first == 0)), column, s.width)
        grad_weight = query * grad_query + grad_mean * load_rows(mean_rows, column, s.width)
        grad_bias = query * grad_offset + grad_mean * (total * _inverse_total(total, total_epsilon))[:, None]
        tl.store(own_sums + s.slots * s.width, tl.sum(grad_weight, 0, keep_dims=True), column < s.width)
        tl.store(own_sums + (s.slots + 1) * s.width, tl.sum(grad_bias, 0, keep_dims=True), column < s.width)
        grad_query *= load_vector(norm_weight, column, s.width)
        grad_query += grad_offset * load_vector(norm_bias, column, s.width)
    tl.store(own_sums + slot[:, None] * s.width, grad_query, (slot[:, None] < s.slots) & (column < s.width))


@triton.jit
def sum_kernel(
    grad_q: tl.tensor,
    grad_norm_weight: tl.tensor,
    grad_norm_bias: tl.tensor,
    partial_sums: tl.tensor,
    batch: tl.tensor,
    spans: tl.tensor,
    s: tl.constexpr,
) -> None:
    """The first programs add up the norm's gradients, 16 columns each, and each of the others one slot's."""
    program = tl.program_id(0)
    stride = (s.slots + 2) * s.width
    if program < s.norm_programs:
        some = program // 2 * 16 + tl.arange(0, 16)[None, :]
        is_bias = program % 2
        first_norm_row = partial_sums + (s.slots + is_bias) * s.width
        norm_total = _sum_rows(first_norm_row, batch * spans, stride, some, some < s.width, block=256)
        tl.store(tl.where(is_bias == 0, grad_norm_weight, grad_norm_bias) + some, norm_total, some < s.width)
    else:
        row = (program - s.norm_programs).to(tl.int64)
        column = tl.arange(0, s.padded_width)[None, :]
        slots = tl.maximum(s.slots, 1)
        first = partial_sums + row // slots * spans * stride + row % slots * s.width
        cells = grad_q + row * s.width + column
        tl.store(cells, _sum_rows(first, spans, stride, column, column < s.width, s.block), column < s.width)
