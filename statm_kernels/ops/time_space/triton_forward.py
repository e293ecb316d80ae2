"""The forward kernel. A program computes both branches for a few slots of one head of one sample."""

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
    shared_keys,
    shared_logits,
    stream_indices,
    visible_frames,
)
from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, dense_view, dot, load, store, strided_view


@triton.jit
def forward_kernel(
    q_time: tl.tensor, keys: tl.tensor, values: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    age_keys: tl.tensor, age_values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, seed: tl.tensor,
    out: tl.tensor, out_space: tl.tensor, kept: tl.tensor,
    q_time_strides: tl.tuple, keys_strides: tl.tuple, values_strides: tl.tuple, q_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, age_keys_strides: tl.tuple, age_values_strides: tl.tuple,
    out_strides: tl.tuple,
    mask_stride: tl.tensor, batch: tl.tensor, length: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    gain: tl.tensor, window: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, part = locate(s.row_blocks, s)
    first_slot = part * s.rows
    context = (sample, head, slot_mask + sample * mask_stride, scale, (seed, threshold, gain), window)
    ring = read_ring(counts, sample, length, s)
    slot, column = first_slot + tl.arange(0, s.rows), tl.arange(0, s.columns)[None, :]
    inside = (slot[:, None] < s.slots) & (column < s.width)

    # Space goes first: it does not wait for `count` to arrive.
    if s.space:
        k_view, v_view = strided_view(k, k_strides, sample, head), strided_view(v, v_strides, sample, head)
        query = strided_view(q, q_strides, sample, head)
        if s.space_depth:
            space = attend_space_streamed(context, query, stream_indices(first_slot, s), k_view, v_view, s)
        else:
            space, _ = _attend_shared(context, query, slot, (k_view, k_view), (v_view, v_view), (1, 0, 1), False, s)
        if s.separate or not s.time:
            store(
                strided_view(out_space if s.time else out, out_strides, sample, head),
                0,
                slot[:, None],
                column,
                inside,
                space,
            )

    if s.time:
        query = strided_view(q_time, q_time_strides, sample, head)
        key_source = strided_view(keys, keys_strides, sample, head), strided_view(age_keys, age_keys_strides, 0, head)
        value_source = (
            strided_view(values, values_strides, sample, head),
            strided_view(age_values, age_values_strides, 0, head),
        )
        if s.all_slots:
            time, log_total = _attend_shared(context, query, slot, key_source, value_source, ring, True, s)
        else:
            indices = stream_indices(first_slot, s)
            time, log_total = attend_streamed(context, query, indices, key_source, value_source, ring, True, s)
        if s.training:
            store(dense_view(kept, sample, head, 1, s), 0, slot[:, None], column, inside, time)
            log_totals = kept + batch.to(tl.int64) * (s.slots * s.heads * s.width)
            tl.store(log_totals + row_number(context, slot[:, None], s), log_total, slot[:, None] < s.slots)
        if s.space and not s.separate:
            time += space
        store(strided_view(out, out_strides, sample, head), 0, slot[:, None], column, inside, time)


@triton.jit
def attend_space_streamed(
    context: tl.tuple, query: tl.tuple, indices: tl.tuple, k: tl.tuple, v: tl.tuple, s: tl.constexpr
) -> tl.tensor:
    """Space as a ring with a frame for each slot, which all queries read."""
    keys, values = (k[0], k[2], 0), (v[0], v[2], 0)
    return attend_streamed(context, query, indices, (keys, keys), (values, values), (s.slots, 0, 1), False, s)[0]


@triton.jit
def attend_streamed(
    context: tl.tuple,
    query: tl.tuple,
    indices: tl.tuple,
    key_source: tl.tuple,
    value_source: tl.tuple,
    ring: tl.tuple,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """Each slot reads its keys for itself, one per frame of `ring`, with no matrix product and no shared memory."""
    _, slot, column = indices
    q = load(query, 0, slot, column, (slot < s.slots) & (column < s.width)).to(tl.float32) * (context[3] * LOG2_E)
    operands = context, q, key_source, value_source, ring, indices
    top, total, out = tl.full(slot.shape, LOWEST, tl.float32), tl.zeros(slot.shape, tl.float32), tl.zeros_like(q)
    if in_time:
        # Deep passes hide the latency of a long ring. A shallow last pass spares a short ring their idle steps.
        deep_frames = tl.maximum(ring[0] - s.last_depth * s.splits, 0)
        for start in range(0, deep_frames, s.depth * s.splits):
            top, total, out = _stream_pass(operands, start, top, total, out, s.depth, True, s)
        rest = tl.cdiv(deep_frames, s.depth * s.splits) * (s.depth * s.splits)
        if rest < ring[0]:
            top, total, out = _stream_pass(operands, rest, top, total, out, s.last_depth, True, s)
    else:
        for start in range(0, s.slots, s.space_depth * s.splits):
            top, total, out = _stream_pass(operands, start, top, total, out, s.space_depth, False, s)
    if s.splits > 1:
        tops = by_split(top, s)
        top = tl.max(tops, 1)
        share = tl.exp2(tops - top[:, None, :])
        out, total = tl.sum(by_split(out, s) * share, 1), tl.sum(by_split(total, s) * share, 1)
    return _normalise(out, top, total)


@triton.jit
def _stream_pass(
    operands: tl.tuple,
    start: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    depth: tl.constexpr,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """Fold `depth` frames per split into a running softmax."""
    context, q, key_source, value_source, ring, indices = operands
    first_frame, slot, column = start + indices[0], indices[1], indices[2]
    visible = visible_frames(context, ring, first_frame, depth, s.masked and not in_time, s)
    k = load_frames(key_source, ring, first_frame, slot, column, visible, in_time and s.aged_keys, s)
    v = load_frames(value_source, ring, first_frame, slot, column, visible, in_time and s.aged_values, s)
    logits, new_top = (), top
    for step in tl.static_range(depth):
        logits += (tl.where(visible[step], tl.sum(q * k[step], 1, keep_dims=True), float("-inf")),)
        new_top = tl.maximum(new_top, logits[step])
    decay = tl.exp2(top - new_top)
    total, out = total * decay, out * decay
    for step in tl.static_range(depth):
        weight = tl.exp2(logits[step] - new_top)
        total += weight
        if s.dropout:
            weight *= kept_share(context, slot, first_frame + step * s.splits, in_time, s)
        out += weight * v[step]
    return new_top, total, out


@triton.jit
def _attend_shared(
    context: tl.tuple,
    query: tl.tuple,
    slot: tl.tensor,
    key_source: tl.tuple,
    value_source: tl.tuple,
    ring: tl.tuple,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """All slots see the same keys: every slot of every frame in `ring`. Space is a ring of one frame."""
    column = tl.arange(0, s.columns)[None, :]
    top = tl.full((s.rows, 1), LOWEST, tl.float32)
    total = tl.zeros((s.rows, 1), tl.float32)
    out = tl.zeros((s.rows, s.columns), tl.float32)
    for start in range(0, ring[0] * s.slots, s.keys):
        key = start + tl.arange(0, s.keys)
        keys = shared_keys(context, ring, key, s)
        frame, key_slot, visible = keys
        mask = visible[:, None] & (column < s.width)
        v = load_entries(value_source, ring, frame[:, None], key_slot[:, None], column, mask, in_time and s.aged_values)
        logits = shared_logits(context, query, slot, key_source, ring, keys, in_time and s.aged_keys, s)
        new_top = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        weights, decay = tl.exp2(logits - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        if s.dropout:
            weights *= kept_share(context, slot[:, None], key[None, :], in_time, s)
        if s.windowed:  # a weight of zero would not keep NaN from the rows that cannot see it
            broken = ~(tl.abs(v.to(tl.float32)) < float("inf"))
            reached = dot(tl.where(logits == float("-inf"), 0.0, 1.0), broken.to(tl.float32), s) > 0
            out, v = tl.where(reached, float("nan"), out), tl.where(broken, 0.0, v)
        out = out * decay + dot(weights, v, s)
        top = new_top
    return _normalise(out, top, total)


@triton.jit
def _normalise(out: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The weighted mean and the base-2 log-sum-exp. With nothing to attend to, `out` is and stays zero."""
    total = tl.where(total == 0, 1.0, total)
    return out * (1 / total), top + tl.log2(total)
