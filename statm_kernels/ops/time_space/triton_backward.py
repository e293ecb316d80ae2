"""The backward kernels.

The branches have no gradient in common, so one launch holds programs of two kinds, for time and for space. Each cell
of each gradient is written once, by one program: there are no atomics, and results repeat bit for bit.
"""

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_entries import (
    by_split,
    kept_share,
    load_entries,
    load_frames,
    locate,
    read_ring,
    row_number,
    row_products,
    shared_keys,
    shared_logits,
    stream_indices,
    visible_frames,
)
from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, dense_view, dot, load, store, strided_view


@triton.jit
def backward_kernel(
    q_time: tl.tensor, keys: tl.tensor, values: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    age_keys: tl.tensor, age_values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, seed: tl.tensor,
    d_time: tl.tensor, d_space: tl.tensor, kept: tl.tensor, d_q_time: tl.tensor, d_keys: tl.tensor, d_values: tl.tensor,
    d_q: tl.tensor, d_k: tl.tensor, d_v: tl.tensor,
    q_time_strides: tl.tuple, keys_strides: tl.tuple, values_strides: tl.tuple, q_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, age_keys_strides: tl.tuple, age_values_strides: tl.tuple,
    out_strides: tl.tuple, grad_strides: tl.tuple,
    mask_stride: tl.tensor, batch: tl.tensor, length: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    gain: tl.tensor, window: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, part = locate(s.space_parts + s.time_parts, s)
    context = (sample, head, slot_mask + sample * mask_stride, scale, (seed, threshold, gain), window)

    if part < s.space_parts:
        if s.space:
            k_view, v_view = strided_view(k, k_strides, sample, head), strided_view(v, v_strides, sample, head)
            query, d_out = strided_view(q, q_strides, sample, head), strided_view(d_space, out_strides, sample, head)
            space_grads = (
                strided_view(d_q, grad_strides, sample, head),
                strided_view(d_k, grad_strides, sample, head),
                strided_view(d_v, grad_strides, sample, head),
            )
            space_operands = query, (k_view, k_view), (v_view, v_view), d_out
            _shared_backward(context, part, space_operands, space_grads, (1, 0, 1), None, False, s)
    elif s.time:
        ring = read_ring(counts, sample, length, s)
        operands = (
            strided_view(q_time, q_time_strides, sample, head),
            (strided_view(keys, keys_strides, sample, head), strided_view(age_keys, age_keys_strides, 0, head)),
            (strided_view(values, values_strides, sample, head), strided_view(age_values, age_values_strides, 0, head)),
            strided_view(d_time, out_strides, sample, head),
        )
        grads = (
            strided_view(d_q_time, grad_strides, sample, head),
            dense_view(d_keys, sample, head, length, s),
            dense_view(d_values, sample, head, length, s),
        )
        forward = dense_view(kept, sample, head, 1, s), kept + batch.to(tl.int64) * (s.slots * s.heads * s.width)
        if s.all_slots:
            _shared_backward(context, part - s.space_parts, operands, grads, ring, forward, True, s)
        else:
            _own_past_backward(context, (part - s.space_parts) * s.rows, operands, grads, ring, forward, s)


@triton.jit
def _own_past_backward(
    context: tl.tuple,
    first_slot: tl.tensor,
    operands: tl.tuple,
    grads: tl.tuple,
    ring: tl.tuple,
    forward: tl.tuple,
    s: tl.constexpr,
) -> None:
    """`forward` is the view of the forward pass's output, and the pointer to its log-sum-exps."""
    query, key_source, value_source, d_out_view = operands
    split, slot, column = stream_indices(first_slot, s)
    inside = (slot < s.slots) & (column < s.width)
    q = load(query, 0, slot, column, inside).to(tl.float32)
    d_out = load(d_out_view, 0, slot, column, inside).to(tl.float32)
    log_total = tl.load(forward[1] + row_number(context, slot, s), slot < s.slots, other=0.0)
    mean_d_weight = tl.sum(d_out * load(forward[0], 0, slot, column, inside), 1, keep_dims=True)
    scaled_q = q * (context[3] * LOG2_E)
    d_q = tl.zeros(q.shape, tl.float32)
    # Over the whole ring, since positions that were never written get zeros.
    for start in range(0, ring[2], s.depth * s.splits):
        visible = visible_frames(context, ring, start + split, s.depth, False, s)
        k = load_frames(key_source, ring, start + split, slot, column, visible, s.aged_keys, s)
        v = load_frames(value_source, ring, start + split, slot, column, visible, s.aged_values, s)
        for step in tl.static_range(s.depth):
            frame = start + split + step * s.splits
            logit = tl.sum(scaled_q * k[step], 1, keep_dims=True)
            weight = tl.exp2(tl.where(visible[step], _at_most_zero(logit - log_total), float("-inf")))
            share = kept_share(context, slot, frame, True, s) if s.dropout else 1.0
            d_logit = weight * (tl.sum(d_out * v[step], 1, keep_dims=True) * share - mean_d_weight) * context[3]
            d_q += d_logit * k[step]
            store(grads[1], frame, slot, column, (frame < ring[2]) & inside, d_logit * q)
            store(grads[2], frame, slot, column, (frame < ring[2]) & inside, weight * share * d_out)
    slot = first_slot + tl.arange(0, s.rows)[:, None]
    store(grads[0], 0, slot, column, (slot < s.slots) & (column < s.width), tl.sum(by_split(d_q, s), 1))


@triton.jit
def _shared_backward(
    context: tl.tuple,
    chunk: tl.tensor,
    operands: tl.tuple,
    grads: tl.tuple,
    ring: tl.tuple,
    forward: tl.tuple,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> None:
    """One chunk of columns of the three gradients, for all slots. Wide heads would not fit in registers whole."""
    query, key_source, value_source, d_out_view = operands
    one_tile: tl.constexpr = not in_time and s.all_rows <= 32
    block: tl.constexpr = s.all_rows if one_tile else s.keys
    aged_keys: tl.constexpr = in_time and s.aged_keys
    slot, column = tl.arange(0, s.all_rows), chunk * s.chunk + tl.arange(0, s.chunk)[None, :]
    inside = (slot[:, None] < s.slots) & (column < s.width)
    if in_time:
        log_total = tl.load(forward[1] + row_number(context, slot, s), slot < s.slots, other=0.0)[:, None]
        mean_d_weight = _row_sums_of_products(d_out_view, forward[0], slot[:, None], s)
    elif not one_tile:
        log_total, mean_d_weight = _row_statistics(context, operands, ring, slot, s)
    d_q = tl.zeros((s.all_rows, s.chunk), tl.float32)
    for start in tl.range(0, ring[2] * s.slots, block, disable_licm=not one_tile):  # hoisted addresses would spill
        key = start + tl.arange(0, block)
        keys = shared_keys(context, ring, key, s)
        frame, key_slot = keys[0][:, None], keys[1][:, None]
        q, d_out = load(query, 0, slot[:, None], column, inside), load(d_out_view, 0, slot[:, None], column, inside)
        k = load_entries(key_source, ring, frame, key_slot, column, keys[2][:, None] & (column < s.width), aged_keys)
        logits = shared_logits(context, query, slot, key_source, ring, keys, aged_keys, s)
        share = kept_share(context, slot[:, None], key[None, :], in_time, s) if s.dropout else 1.0
        d_weights = row_products(d_out_view, slot, value_source, ring, keys, in_time and s.aged_values, s) * share
        if not one_tile:
            weights = tl.exp2(_at_most_zero(logits - log_total))
            d_logits = weights * (d_weights - mean_d_weight) * context[3]
        else:
            weights = tl.exp2(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), LOWEST))
            weights *= 1 / tl.maximum(tl.sum(weights, 1, keep_dims=True), 1.0)
            d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1, keep_dims=True)) * context[3]
        exists = (frame < ring[2]) & (column < s.width)
        store(grads[2], frame, key_slot, column, exists, dot(tl.trans(weights * share), d_out, s))
        store(grads[1], frame, key_slot, column, exists, dot(tl.trans(d_logits), q, s))
        d_q += dot(d_logits, k, s)
    store(grads[0], 0, slot[:, None], column, inside, d_q)


@triton.jit
def _row_statistics(
    context: tl.tuple, operands: tl.tuple, ring: tl.tuple, slot: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """For space with more keys than one tile: each row's log-sum-exp, and its mean gradient of the weights."""
    query, key_source, value_source, d_out_view = operands
    top = tl.full((s.all_rows, 1), LOWEST, tl.float32)
    total, mean = tl.zeros((s.all_rows, 1), tl.float32), tl.zeros((s.all_rows, 1), tl.float32)
    for start in range(0, s.slots, s.keys):
        key = start + tl.arange(0, s.keys)
        keys = shared_keys(context, ring, key, s)
        logits = shared_logits(context, query, slot, key_source, ring, keys, False, s)
        share = kept_share(context, slot[:, None], key[None, :], False, s) if s.dropout else 1.0
        d_weights = row_products(d_out_view, slot, value_source, ring, keys, False, s) * share
        new_top = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        weights, decay = tl.exp2(logits - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        top, mean = new_top, mean * decay + tl.sum(weights * d_weights, 1, keep_dims=True)
    total = tl.maximum(total, 1.0)
    return top + tl.log2(total), mean / total


@triton.jit
def _at_most_zero(log_weight: tl.tensor) -> tl.tensor:
    """A huge logit that rounds differently than it did in the forward pass must not overflow."""
    return tl.where(log_weight > 0, 0.0, log_weight)


@triton.jit
def _row_sums_of_products(left: tl.tuple, right: tl.tuple, slot: tl.tensor, s: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((s.all_rows, 1), tl.float32)
    for start in range(0, s.width, s.chunk):
        column = start + tl.arange(0, s.chunk)[None, :]
        inside = (slot < s.slots) & (column < s.width)
        sums += tl.sum(load(left, 0, slot, column, inside) * load(right, 0, slot, column, inside), 1, keep_dims=True)
    return sums


@triton.jit
def age_grad_kernel(
    d_keys: tl.tensor,
    d_values: tl.tensor,
    d_age_keys: tl.tensor,
    d_age_values: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    """An age table's gradient is the ring's, summed over samples and slots by age."""
    program = tl.program_id(0)
    head, age = program % s.heads, program // s.heads
    if s.aged_keys:
        _sum_one_age(d_keys, d_age_keys, counts, batch, length, age, head, s)
    if s.aged_values:
        _sum_one_age(d_values, d_age_values, counts, batch, length, age, head, s)


@triton.jit
def _sum_one_age(
    d_ring: tl.tensor,
    d_table: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    age: tl.tensor,
    head: tl.tensor,
    s: tl.constexpr,
) -> None:
    block: tl.constexpr = 32 * s.warps * 16 // s.columns
    column = tl.arange(0, s.columns)[None, :]
    total = tl.zeros((block, s.columns), tl.float32)
    for start in range(0, batch * s.slots, block):
        row = start + tl.arange(0, block)[:, None]
        sample = tl.minimum(row // s.slots, batch - 1).to(tl.int64)
        frame = (read_ring(counts, sample, length, s)[1] - age + length) % length
        mask = (row < batch * s.slots) & (column < s.width)
        total += load(dense_view(d_ring, sample, head, length, s), frame, row % s.slots, column, mask)
    row_start = (age.to(tl.int64) * s.heads + head) * s.width
    tl.store(d_table + row_start + column, tl.sum(total, 0, keep_dims=True), column < s.width)
