"""The backward kernels of time-space attention. Read `triton_forward` first.

For one query with weights w = softmax(scale * K q) and out = w V:

    grad_w      = V grad_out
    delta       = sum(w * grad_w), which equals grad_out . out
    grad_logits = w * (grad_w - delta) * scale
    grad_q      = grad_logits K,    grad_K = outer(grad_logits, q),    grad_V = outer(w, grad_out)

The weights are computed again. Time gets the log-sum-exp and `out` from the forward pass, and so reads the ring only
once; space is small, and saves nothing.

The branches have no gradient in common, so one launch holds programs of two kinds. Each head of each sample has
`s.space_parts` programs for space, then `s.time_parts` for time. With streamed keys a program takes `s.rows` slots.
With shared keys it takes all slots, and one chunk of head_dim. So each cell of each gradient is written once, by one
program: there are no atomics, and results repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_entries import (
    Branch,
    Program,
    RingCursor,
    Source,
    by_split,
    dot_entries,
    frames_below,
    load_entries,
    load_frames,
    locate,
    logsumexp_pointer,
    query_index,
    read_ring,
    shared_keys,
    shared_logits,
    stream_tile,
    weight_dropout,
)
from statm_kernels.runtime.triton_common import (
    LOG2_E,
    LOWEST,
    Dropout,
    View,
    dense_view,
    dot,
    load,
    store,
    strided_view,
)


class Grads(NamedTuple):
    """One branch's gradients: `out` is read, and the others are written."""

    out: View
    query: View
    key: View
    value: View


class SavedTime(NamedTuple):
    """What the forward kernel saved of the temporal branch."""

    out: View
    logsumexps: tl.tensor  # points to [B, N, H], in base 2


@triton.jit
def backward_kernel(
    # The op's `Inputs`. A pointer that the settings never read may be null.
    q_time: tl.tensor, keys: tl.tensor, values: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    age_keys: tl.tensor, age_values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, seed: tl.tensor,
    # The gradients of the two outputs, which are one tensor if the op summed them.
    grad_time: tl.tensor, grad_space: tl.tensor, saved: tl.tensor,
    # Outputs. The ring's gradients are contiguous.
    grad_q_time: tl.tensor, grad_keys: tl.tensor, grad_values: tl.tensor,
    grad_q: tl.tensor, grad_k: tl.tensor, grad_v: tl.tensor,
    # Strides of sample, frame, slot and head.
    q_time_strides: tl.tuple, keys_strides: tl.tuple, values_strides: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    age_keys_strides: tl.tuple, age_values_strides: tl.tuple, out_strides: tl.tuple, grad_strides: tl.tuple,
    # Scalars.
    mask_stride: tl.tensor, batch: tl.tensor, length: tl.tensor, scale: tl.tensor,
    dropout_threshold: tl.tensor, dropout_rescale: tl.tensor, window: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradients of both branches' queries, keys and values."""
    sample, head, part = locate(s.space_parts + s.time_parts, s)
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    program = Program(sample, head, slot_mask + sample * mask_stride, scale, dropout, window)

    if part < s.space_parts:
        if s.has_space:
            frame = Branch(
                key=Source(strided_view(k, k_strides, sample, head), ages=None),
                value=Source(strided_view(v, v_strides, sample, head), ages=None),
                query=strided_view(q, q_strides, sample, head),
                ring=RingCursor(filled=1, newest=0, length=1),
            )
            frame_grads = Grads(
                out=strided_view(grad_space, out_strides, sample, head),
                query=strided_view(grad_q, grad_strides, sample, head),
                key=strided_view(grad_k, grad_strides, sample, head),
                value=strided_view(grad_v, grad_strides, sample, head),
            )
            _shared_backward(program, frame, frame_grads, saved=None, chunk=part, in_time=False, s=s)
    elif s.has_time:
        past = Branch(
            ring=read_ring(counts, sample, length, s),
            query=strided_view(q_time, q_time_strides, sample, head),
            key=Source(
                entries=strided_view(keys, keys_strides, sample, head),
                ages=strided_view(age_keys, age_keys_strides, 0, head) if s.has_age_keys else None,
            ),
            value=Source(
                entries=strided_view(values, values_strides, sample, head),
                ages=strided_view(age_values, age_values_strides, 0, head) if s.has_age_values else None,
            ),
        )
        past_grads = Grads(
            out=strided_view(grad_time, out_strides, sample, head),
            query=strided_view(grad_q_time, grad_strides, sample, head),
            key=dense_view(grad_keys, sample, head, length, s),
            value=dense_view(grad_values, sample, head, length, s),
        )
        saved_time = SavedTime(dense_view(saved, sample, head, 1, s), logsumexp_pointer(saved, batch, s))
        time_part = part - s.space_parts
        if s.all_slots:
            _shared_backward(program, past, past_grads, saved_time, chunk=time_part, in_time=True, s=s)
        else:
            _streamed_backward(program, past, past_grads, saved_time, first_slot=time_part * s.rows, s=s)


@triton.jit
def _streamed_backward(
    program: Program, branch: Branch, grads: Grads, saved: SavedTime, first_slot: tl.tensor, s: tl.constexpr
) -> None:
    """The gradients of `s.rows` slots that each attend to their own past."""
    ring = branch.ring
    tile = stream_tile(first_slot, s)
    split, slot, column = tile
    inside = (slot < s.slots) & (column < s.head_dim)
    q = load(branch.query, 0, slot, column, inside).to(tl.float32)
    grad_out = load(grads.out, 0, slot, column, inside).to(tl.float32)
    logsumexp = tl.load(saved.logsumexps + query_index(program, slot, s), slot < s.slots, other=0.0)
    delta = tl.sum(grad_out * load(saved.out, 0, slot, column, inside), 1, keep_dims=True)
    scaled_q = q * (program.scale * LOG2_E)
    grad_q = tl.zeros(q.shape, tl.float32)

    # Over the whole ring, since positions that were never written get zeros.
    for start in range(0, ring.length, s.depth * s.splits):
        first_frame = start + split
        visible = frames_below(ring.filled, first_frame, s.depth, flags=None, s=s)
        k = load_frames(branch.key, ring, first_frame, tile, visible, s)
        v = load_frames(branch.value, ring, first_frame, tile, visible, s)
        for step in tl.static_range(s.depth):
            frame = first_frame + step * s.splits
            logit = tl.sum(scaled_q * k[step], 1, keep_dims=True)
            weight = tl.exp2(tl.where(visible[step], _at_most_zero(logit - logsumexp), float("-inf")))
            dropout = weight_dropout(program, slot, frame, in_time=True, s=s) if s.has_dropout else 1.0
            grad_weight = tl.sum(grad_out * v[step], 1, keep_dims=True) * dropout
            grad_logit = weight * (grad_weight - delta) * program.scale
            grad_q += grad_logit * k[step]
            exists = (frame < ring.length) & inside
            store(grads.key, frame, slot, column, exists, grad_logit * q)
            store(grads.value, frame, slot, column, exists, weight * dropout * grad_out)

    slot = first_slot + tl.arange(0, s.rows)[:, None]
    inside = (slot < s.slots) & (column < s.head_dim)
    store(grads.query, 0, slot, column, inside, tl.sum(by_split(grad_q, s), 1))


@triton.jit
def _shared_backward(
    program: Program,
    branch: Branch,
    grads: Grads,
    saved: SavedTime,
    chunk: tl.tensor,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> None:
    """One chunk of head_dim of the gradients of all slots. Large heads would not fit in registers whole.

    `saved` is None in space.
    """
    ring = branch.ring
    # If one block holds all the keys, the softmax is done within it, and needs no statistics beforehand.
    one_block: tl.constexpr = not in_time and s.padded_slots <= 32
    key_block: tl.constexpr = s.padded_slots if one_block else s.key_block
    slot = tl.arange(0, s.padded_slots)
    column = chunk * s.chunk + tl.arange(0, s.chunk)[None, :]
    inside = (slot[:, None] < s.slots) & (column < s.head_dim)
    if in_time:
        logsumexp = tl.load(saved.logsumexps + query_index(program, slot, s), slot < s.slots, other=0.0)[:, None]
        delta = _dot_rows(grads.out, saved.out, slot[:, None], s)
    elif not one_block:
        logsumexp, delta = _space_statistics(program, branch, grads.out, slot, s)
    grad_q = tl.zeros((s.padded_slots, s.chunk), tl.float32)

    # Hoisted out of this loop, the addresses would spill.
    for start in tl.range(0, ring.length * s.slots, key_block, disable_licm=not one_block):
        key = start + tl.arange(0, key_block)
        keys = shared_keys(program, ring, key, s)
        frame = keys.frame[:, None]
        key_slot = keys.slot[:, None]
        q = load(branch.query, 0, slot[:, None], column, inside)
        grad_out = load(grads.out, 0, slot[:, None], column, inside)
        k = load_entries(branch.key, ring, frame, key_slot, column, keys.visible[:, None] & (column < s.head_dim))
        logits = shared_logits(program, branch, slot, keys, s)
        dropout = weight_dropout(program, slot[:, None], key[None, :], in_time, s) if s.has_dropout else 1.0
        grad_weights = dot_entries(grads.out, slot, branch.value, ring, keys, s) * dropout
        if one_block:
            weights = tl.exp2(logits - tl.maximum(tl.max(logits, 1, keep_dims=True), LOWEST))
            weights *= 1 / tl.maximum(tl.sum(weights, 1, keep_dims=True), 1.0)
            delta = tl.sum(weights * grad_weights, 1, keep_dims=True)
        else:
            weights = tl.exp2(_at_most_zero(logits - logsumexp))
        grad_logits = weights * (grad_weights - delta) * program.scale
        exists = (frame < ring.length) & (column < s.head_dim)
        store(grads.value, frame, key_slot, column, exists, dot(tl.trans(weights * dropout), grad_out, s))
        store(grads.key, frame, key_slot, column, exists, dot(tl.trans(grad_logits), q, s))
        grad_q += dot(grad_logits, k, s)
    store(grads.query, 0, slot[:, None], column, inside, grad_q)


@triton.jit
def _space_statistics(program: Program, branch: Branch, grad_out: View, slot: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """Each query's log-sum-exp and delta, by an online softmax, for space with more keys than one block."""
    max_logit = tl.full((s.padded_slots, 1), LOWEST, tl.float32)
    weight_sum = tl.zeros((s.padded_slots, 1), tl.float32)
    delta_sum = tl.zeros((s.padded_slots, 1), tl.float32)
    for start in range(0, s.slots, s.key_block):
        key = start + tl.arange(0, s.key_block)
        keys = shared_keys(program, branch.ring, key, s)
        logits = shared_logits(program, branch, slot, keys, s)
        dropout = weight_dropout(program, slot[:, None], key[None, :], in_time=False, s=s) if s.has_dropout else 1.0
        grad_weights = dot_entries(grad_out, slot, branch.value, branch.ring, keys, s) * dropout
        new_max = tl.maximum(max_logit, tl.max(logits, 1, keep_dims=True))
        weights = tl.exp2(logits - new_max)
        decay = tl.exp2(max_logit - new_max)
        weight_sum = weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
        delta_sum = delta_sum * decay + tl.sum(weights * grad_weights, 1, keep_dims=True)
        max_logit = new_max
    weight_sum = tl.maximum(weight_sum, 1.0)
    return max_logit + tl.log2(weight_sum), delta_sum / weight_sum


@triton.jit
def _at_most_zero(log_weight: tl.tensor) -> tl.tensor:
    """Clamp, since a huge logit that rounds differently than it did in the forward pass must not overflow."""
    return tl.where(log_weight > 0, 0.0, log_weight)


@triton.jit
def _dot_rows(left: View, right: View, slot: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`left[slot] . right[slot]`, as [slots, 1]."""
    sums = tl.zeros((s.padded_slots, 1), tl.float32)
    for start in range(0, s.head_dim, s.chunk):
        column = start + tl.arange(0, s.chunk)[None, :]
        inside = (slot < s.slots) & (column < s.head_dim)
        sums += tl.sum(load(left, 0, slot, column, inside) * load(right, 0, slot, column, inside), 1, keep_dims=True)
    return sums


@triton.jit
def age_grad_kernel(
    grad_keys: tl.tensor,
    grad_values: tl.tensor,
    grad_age_keys: tl.tensor,
    grad_age_values: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Sum the ring's gradients over samples and slots, into the age tables'. A program takes one head of one age."""
    head = tl.program_id(0) % s.heads
    age = tl.program_id(0) // s.heads
    if s.has_age_keys:
        _sum_one_age(grad_keys, grad_age_keys, counts, batch, length, age, head, s)
    if s.has_age_values:
        _sum_one_age(grad_values, grad_age_values, counts, batch, length, age, head, s)


@triton.jit
def _sum_one_age(
    grad_ring: tl.tensor,
    grad_table: tl.tensor,
    counts: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    age: tl.tensor,
    head: tl.tensor,
    s: tl.constexpr,
) -> None:
    rows: tl.constexpr = 32 * s.warps * 16 // s.padded_head_dim  # 16 numbers for each thread
    column = tl.arange(0, s.padded_head_dim)[None, :]
    total = tl.zeros((rows, s.padded_head_dim), tl.float32)
    for start in range(0, batch * s.slots, rows):
        row = start + tl.arange(0, rows)[:, None]
        sample = tl.minimum(row // s.slots, batch - 1).to(tl.int64)
        ring = read_ring(counts, sample, length, s)
        frame = (ring.newest - age + length) % length
        mask = (row < batch * s.slots) & (column < s.head_dim)
        total += load(dense_view(grad_ring, sample, head, length, s), frame, row % s.slots, column, mask)
    row_start = (age.to(tl.int64) * s.heads + head) * s.head_dim
    tl.store(grad_table + row_start + column, tl.sum(total, 0, keep_dims=True), column < s.head_dim)
