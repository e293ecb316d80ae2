"""The kernels. A second, small kernel adds up the programs' results in a fixed order.

A program takes a span of one sample's positions and a chunk of the columns. Wider rows would not fit in registers, so
each chunk's program works out the softmax for itself, from cache. The norm's gain and shift are linear, so they are
applied to the N queries and results, and never to the P positions.
"""

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, dot, load_vector


@triton.jit
def _locate(
    slot_mask: tl.tensor, mask_stride: tl.tensor, positions: tl.tensor, span: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """The program's span among all, its sample, the ends of its positions, its columns, and which slots compete."""
    part, parts = (tl.program_id(0) // s.chunks).to(tl.int64), tl.cdiv(positions, span)
    sample, first, slot = part // parts, (part % parts).to(tl.int32) * span, tl.arange(0, s.all_rows)
    shown = slot < s.slots
    if s.masked:
        shown &= tl.load(slot_mask + sample * mask_stride + slot, shown, other=0) != 0
    return part, sample, first, tl.minimum(first + span, positions), _columns(tl.program_id(0) % s.chunks, s), shown


@triton.jit
def _columns(index: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return index * s.chunk + tl.arange(0, s.chunk)[None, :]


@triton.jit
def _load(rows: tl.tuple, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`rows` is a column of pointers and a column of booleans."""
    return tl.load(rows[0] + column, rows[1] & (column < s.width), other=0.0)


@triton.jit
def _factors(
    rows: tl.tuple, norm_weight: tl.tensor, norm_bias: tl.tensor, column: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """`(factors, offsets)` such that row . norm(x) = factor . standardised(x) + offset.

    A standardised x sums to 0, so the factors may be centred. The gradient through them then needs no centring.
    `factors` holds the program's own chunk, and what `_read_factors` needs for the others.
    """
    mean, offsets = tl.zeros((s.all_rows, 1), tl.float32), tl.zeros((s.all_rows, 1), tl.float32)
    if s.normed:
        for index in range(s.chunks):
            chunk = _load(rows, _columns(index, s), s)
            mean += tl.sum(chunk * load_vector(norm_weight, _columns(index, s), s.width), 1, keep_dims=True) / s.width
            offsets += tl.sum(chunk * load_vector(norm_bias, _columns(index, s), s.width), 1, keep_dims=True)
    source = rows, norm_weight, mean
    return (_read_factors(source, column, s), source), tl.trans(offsets)


@triton.jit
def _read_factors(source: tl.tuple, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    chunk = _load(source[0], column, s)
    if s.normed:
        chunk = tl.where(column < s.width, chunk * load_vector(source[1], column, s.width) - source[2], 0.0)
    return chunk


@triton.jit
def _centred(rows: tl.tuple, mean: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    chunk = _load(rows, column, s)
    if s.normed:
        chunk = tl.where(column < s.width, chunk - mean, 0.0)
    return chunk


@triton.jit
def _read_tile(
    key_rows: tl.tuple,
    value_rows: tl.tuple,
    column: tl.tensor,
    queries: tl.tuple,
    d_means: tl.tuple,
    norm_eps: tl.tensor,
    backward: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """The program's chunk of the standardised keys, one over their deviation, and [positions, slots] products over
    all columns: of keys and queries, and for `backward` of values and `d_means`."""
    mean, squares = tl.zeros((s.tile, 1), tl.float32), tl.zeros((s.tile, 1), tl.float32)
    products, d_products = tl.zeros((s.tile, s.all_rows), tl.float32), tl.zeros((s.tile, s.all_rows), tl.float32)
    if s.normed:
        for index in range(s.chunks):
            mean += tl.sum(_load(key_rows, _columns(index, s), s).to(tl.float32), 1, keep_dims=True) * (1 / s.width)
    own = _centred(key_rows, mean, column, s)
    for index in range(s.chunks):
        some = _columns(index, s)
        keys = own if s.chunks == 1 else _centred(key_rows, mean, some, s)
        if s.normed:
            squares += tl.sum(keys * keys, 1, keep_dims=True)
        products += dot(keys, tl.trans(queries[0] if s.chunks == 1 else _read_factors(queries[1], some, s)), s)
        if backward:
            values = keys if s.tied else _load(value_rows, some, s)
            d_products += dot(values, tl.trans(d_means[0] if s.chunks == 1 else _read_factors(d_means[1], some, s)), s)
    inverse = tl.where(key_rows[1], tl.rsqrt(squares * (1 / s.width) + norm_eps), 0.0)
    if s.normed:
        own, products, d_products = own * inverse, products * inverse, d_products * inverse
    return own, inverse, products, d_products


@triton.jit
def _compete(products: tl.tensor, shown: tl.tensor, exists: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """[positions, slots], so that the softmax stays within a warp."""
    logits = tl.where(shown[None, :], products * (scale * LOG2_E), float("-inf"))
    shares = tl.exp2(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), LOWEST))
    return tl.where(exists, shares * (1 / tl.maximum(tl.sum(shares, 1, keep_dims=True), 1.0)), 0.0)


@triton.jit
def _inverse_total(total: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return 1 / tl.where(total + epsilon == 0, 1.0, total + epsilon)


@triton.jit
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    masks: tl.tensor, partial: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span: tl.tensor, scale: tl.tensor, weight_epsilon: tl.tensor,
    total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`partial` is [spans, N, E + 1]: weighted sums, and totals."""
    part, sample, first, end, column, shown = _locate(slot_mask, mask_stride, positions, span, s)
    slot, leads = tl.arange(0, s.all_rows), tl.program_id(0) % s.chunks == 0
    q_rows = q + sample * q_strides[0] + slot[:, None] * q_strides[1], shown[:, None]
    queries, offsets = _factors(q_rows, norm_weight, norm_bias, column, s)
    sums, totals = tl.zeros((s.chunk, s.all_rows), tl.float32), tl.zeros((s.tile, s.all_rows), tl.float32)
    for start in tl.range(first, end, s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < end
        key_rows = k + sample * k_strides[0] + position * k_strides[1], exists
        value_rows = v + sample * v_strides[0] + position * v_strides[1], exists
        keys, _, products, _ = _read_tile(key_rows, value_rows, column, queries, queries, norm_eps, False, s)
        shares = _compete(products + offsets, shown, exists, scale)
        if s.masks:
            at = (sample * s.slots + slot[None, :]) * positions + position
            tl.store(masks + at, shares, exists & (slot[None, :] < s.slots) & leads)
        weights = tl.where(exists & shown[None, :], shares + weight_epsilon, 0.0)
        sums += dot(tl.trans(keys if s.tied else _load(value_rows, column, s)), weights, s)
        totals += weights
    row = partial + (part * s.slots + slot) * (s.width + 1)
    tl.store(row[:, None] + column, tl.trans(sums), (slot[:, None] < s.slots) & (column < s.width))
    tl.store(row + s.width, tl.sum(totals, 0), (slot < s.slots) & leads)


@triton.jit
def _sum_rows(
    first: tl.tensor, count: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor, block: tl.constexpr
) -> tl.tensor:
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
    partial: tl.tensor,
    kept: tl.tensor,
    parts: tl.tensor,
    total_epsilon: tl.tensor,
    s: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column, only = tl.arange(0, s.columns)[None, :], tl.zeros((1, 1), tl.int32)
    first, stride = (
        partial + (row // s.slots * parts * s.slots + row % s.slots) * (s.width + 1),
        s.slots * (s.width + 1),
    )
    total = _sum_rows(first + s.width, parts, stride, only, only == 0, s.block)
    inverse = _inverse_total(total, total_epsilon)
    mean = _sum_rows(first, parts, stride, column, column < s.width, s.block) * inverse
    if s.training:
        tl.store(kept + row * (s.width + 1) + column, mean, column < s.width)
        tl.store(kept + row * (s.width + 1) + s.width + only, total)
    if s.normed:
        mean = mean * load_vector(norm_weight, column, s.width) + total * inverse * load_vector(
            norm_bias, column, s.width
        )
    tl.store(out + row * s.width + column, mean, column < s.width)


@triton.jit
def backward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    d_out: tl.tensor, d_masks: tl.tensor, d_k: tl.tensor, d_v: tl.tensor, kept: tl.tensor, partial: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    mask_stride: tl.tensor, positions: tl.tensor, span: tl.tensor, scale: tl.tensor, weight_epsilon: tl.tensor,
    total_epsilon: tl.tensor, norm_eps: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`partial` is [spans, N + 2, E]: the gradients of the queries, then of the norm's weight and bias."""
    part, sample, first, end, column, shown = _locate(slot_mask, mask_stride, positions, span, s)
    slot = tl.arange(0, s.all_rows)
    row = sample * s.slots + slot
    q_rows = q + sample * q_strides[0] + slot[:, None] * q_strides[1], shown[:, None]
    d_rows = d_out + row[:, None] * s.width, shown[:, None]
    mean_rows = kept + row[:, None] * (s.width + 1), shown[:, None]
    total = tl.load(kept + row * (s.width + 1) + s.width, shown, other=1.0)
    inverse_total = _inverse_total(total, total_epsilon)[None, :]
    queries, offsets = _factors(q_rows, norm_weight, norm_bias, column, s)
    d_means, d_offsets = _factors(d_rows, norm_weight, norm_bias, column, s)
    # The gradient of a weight is d_mean . (value - mean) / total. The division comes last, in float32, since a slot
    # that won nothing has a tiny total.
    d_offsets *= total_epsilon * inverse_total
    for index in range(s.chunks):
        some = _columns(index, s)
        d_offsets -= tl.sum(_read_factors(d_means[1], some, s) * _load(mean_rows, some, s), 1)[None, :]
    d_queries, d_logit_sums = tl.zeros((s.chunk, s.all_rows), tl.float32), tl.zeros((s.tile, s.all_rows), tl.float32)

    for start in tl.range(first, end, s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < end
        key_rows = k + sample * k_strides[0] + position * k_strides[1], exists
        value_rows = v + sample * v_strides[0] + position * v_strides[1], exists
        keys, inverse, products, d_products = _read_tile(
            key_rows, value_rows, column, queries, d_means, norm_eps, True, s
        )
        shares = _compete(products + offsets, shown, exists, scale)
        d_shares = (d_products + d_offsets) * inverse_total
        if s.masks:
            d_shares += tl.load(d_masks + row[None, :] * positions + position, exists & shown[None, :], other=0.0)
        d_logits = shares * (d_shares - tl.sum(shares * d_shares, 1, keep_dims=True)) * scale
        weights = tl.where(exists & shown[None, :], (shares + weight_epsilon) * inverse_total, 0.0)
        d_queries += dot(tl.trans(keys), d_logits, s)
        at, inside = (sample * positions + position) * s.width + column, exists & (column < s.width)
        d_keys, d_values = dot(d_logits, queries[0], s), dot(weights, d_means[0], s)
        if s.tied:
            d_keys += d_values
        else:
            tl.store(d_v + at, d_values, inside)
        if s.normed:
            d_logit_sums += d_logits
            along = tl.sum(d_logits * products + weights * d_products, 1, keep_dims=True) * (1 / s.width)
            d_keys = (d_keys - keys * along) * inverse
        tl.store(d_k + at, d_keys, inside)

    own, d_query = partial + part * ((s.slots + 2) * s.width) + column, tl.trans(d_queries)
    if s.normed:
        query, d_offset = _load(q_rows, column, s), tl.sum(d_logit_sums, 0)[:, None]
        # The means' share of the norm's gradients is the whole sample's, so its first span takes it.
        d_mean = _load((d_rows[0], d_rows[1] & (first == 0)), column, s)
        d_gain = query * d_query + d_mean * _load(mean_rows, column, s)
        d_shift = query * d_offset + d_mean * (total * _inverse_total(total, total_epsilon))[:, None]
        tl.store(own + s.slots * s.width, tl.sum(d_gain, 0, keep_dims=True), column < s.width)
        tl.store(own + (s.slots + 1) * s.width, tl.sum(d_shift, 0, keep_dims=True), column < s.width)
        d_query = d_query * load_vector(norm_weight, column, s.width) + d_offset * load_vector(
            norm_bias, column, s.width
        )
    tl.store(own + slot[:, None] * s.width, d_query, (slot[:, None] < s.slots) & (column < s.width))


@triton.jit
def sum_kernel(
    d_q: tl.tensor,
    d_norm_weight: tl.tensor,
    d_norm_bias: tl.tensor,
    partial: tl.tensor,
    batch: tl.tensor,
    parts: tl.tensor,
    s: tl.constexpr,
) -> None:
    """The first programs add up the norm's gradients, 16 columns each, and each of the others one slot's."""
    program, stride = tl.program_id(0), (s.slots + 2) * s.width
    if program < s.norm_programs:
        some = program // 2 * 16 + tl.arange(0, 16)[None, :]
        total = _sum_rows(partial + (s.slots + program % 2) * s.width, batch * parts, stride, some, some < s.width, 256)
        tl.store(tl.where(program % 2 == 0, d_norm_weight, d_norm_bias) + some, total, some < s.width)
    else:
        row, column = (program - s.norm_programs).to(tl.int64), tl.arange(0, s.columns)[None, :]
        first = partial + row // tl.maximum(s.slots, 1) * parts * stride + row % tl.maximum(s.slots, 1) * s.width
        tl.store(
            d_q + row * s.width + column,
            _sum_rows(first, parts, stride, column, column < s.width, s.block),
            column < s.width,
        )
