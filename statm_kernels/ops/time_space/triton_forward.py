"""The forward kernel of time-space attention. `reference.py` says the same in PyTorch.

For each sample, head and slot n, with attend(q, K, V) = softmax(scale * K q) V:

    time[n]  = attend(q_time[n], keys[:, n], values[:, n])    its own past, in the ring's filled frames
    space[n] = attend(q[n], k, v)                             the slots of the current frame
    out[n]   = time[n] + space[n]

With `temporal="as"`, time attends to the past of all slots instead. Tensors are [B, N, H, E], for batch, slots, heads
and head_dim; the ring's keys and values are [B, L, N, H, E].

A program computes both branches for `s.rows` slots of one head of one sample. Both use an online softmax, as in
FlashAttention, so each key and value is read once and no weights are stored. There are two ways to read the keys:

- Streamed (`attend_streamed`). A slot's own past is shared with no other query, so there is no matmul to do, and the
  cost is memory latency. Threads therefore load `s.depth` frames before using any. If the slots are too few to occupy
  the program's threads, each slot's frames are dealt out to `s.splits` groups of threads, whose softmaxes are merged
  at the end.
- Shared (`_attend_shared`). All queries see the same keys, so logits and outputs are matmuls, a block of keys at a
  time.

Time is streamed for a slot's own past, and shared for that of all slots. Space is streamed when there are few slots,
which needs no shared memory, and shared otherwise. `triton_settings` makes these choices, and describes each field of
`s`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.time_space.triton_entries import (
    Branch,
    Program,
    RingCursor,
    Source,
    StreamTile,
    by_split,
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


class OnlineSoftmax(NamedTuple):
    """A softmax over the keys seen so far, with a row for each query. A key's weight is exp2(logit - max_logit)."""

    max_logit: tl.tensor  # [rows, 1]
    weight_sum: tl.tensor  # [rows, 1]
    value_sum: tl.tensor  # [rows, head_dim], weighted


@triton.jit
def forward_kernel(
    # The op's `Inputs`. A pointer that the settings never read may be null.
    q_time: tl.tensor, keys: tl.tensor, values: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor,
    age_keys: tl.tensor, age_values: tl.tensor, counts: tl.tensor, slot_mask: tl.tensor, seed: tl.tensor,
    # Outputs.
    out: tl.tensor, out_space: tl.tensor, saved: tl.tensor,
    # Strides of sample, frame, slot and head.
    q_time_strides: tl.tuple, keys_strides: tl.tuple, values_strides: tl.tuple,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    age_keys_strides: tl.tuple, age_values_strides: tl.tuple, out_strides: tl.tuple,
    # Scalars.
    mask_stride: tl.tensor, batch: tl.tensor, length: tl.tensor, scale: tl.tensor,
    dropout_threshold: tl.tensor, dropout_rescale: tl.tensor, window: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write the sum of the branches to `out`; or with `s.separate`, time to `out` and space to `out_space`.

    In training, time's output and log-sum-exp also go to `saved`, so that the backward pass reads the ring only once.
    """
    sample, head, row_block = locate(s.row_blocks, s)
    first_slot = row_block * s.rows
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    program = Program(sample, head, slot_mask + sample * mask_stride, scale, dropout, window)
    ring = read_ring(counts, sample, length, s)
    slot = first_slot + tl.arange(0, s.rows)
    column = tl.arange(0, s.padded_head_dim)[None, :]
    inside = (slot[:, None] < s.slots) & (column < s.head_dim)

    # Space goes first: it does not wait for the ring's count to arrive.
    if s.has_space:
        k_view = strided_view(k, k_strides, sample, head)
        v_view = strided_view(v, v_strides, sample, head)
        q_view = strided_view(q, q_strides, sample, head)
        if s.space_depth > 0:  # few slots: their keys are streamed, as a ring is
            space = attend_space_streamed(program, q_view, k_view, v_view, stream_tile(first_slot, s), s)
        else:
            one_frame = RingCursor(filled=1, newest=0, length=1)
            frame = Branch(q_view, Source(k_view, ages=None), Source(v_view, ages=None), one_frame)
            space, _ = _attend_shared(program, frame, slot, in_time=False, s=s)
        if s.separate or not s.has_time:
            space_view = strided_view(out_space if s.has_time else out, out_strides, sample, head)
            store(space_view, 0, slot[:, None], column, inside, space)

    if s.has_time:
        past = Branch(
            query=strided_view(q_time, q_time_strides, sample, head),
            key=Source(
                entries=strided_view(keys, keys_strides, sample, head),
                ages=strided_view(age_keys, age_keys_strides, 0, head) if s.has_age_keys else None,
            ),
            value=Source(
                entries=strided_view(values, values_strides, sample, head),
                ages=strided_view(age_values, age_values_strides, 0, head) if s.has_age_values else None,
            ),
            ring=ring,
        )
        if s.all_slots:
            time, logsumexp = _attend_shared(program, past, slot, in_time=True, s=s)
        else:
            time, logsumexp = attend_streamed(program, past, stream_tile(first_slot, s), in_time=True, s=s)
        if s.training:
            saved_view = dense_view(saved, sample, head, frames=1, s=s)
            store(saved_view, 0, slot[:, None], column, inside, time)
            logsumexps = logsumexp_pointer(saved, batch, s)
            tl.store(logsumexps + query_index(program, slot[:, None], s), logsumexp, slot[:, None] < s.slots)
        if s.has_space and not s.separate:
            time += space
        store(strided_view(out, out_strides, sample, head), 0, slot[:, None], column, inside, time)


@triton.jit
def attend_space_streamed(program: Program, q: View, k: View, v: View, tile: StreamTile, s: tl.constexpr) -> tl.tensor:
    """Stream the spatial keys, by viewing slot j as frame j of a ring that is the same for every query."""
    keys = View(k.pointer, frame_stride=k.slot_stride, slot_stride=0)
    values = View(v.pointer, frame_stride=v.slot_stride, slot_stride=0)
    ring = RingCursor(filled=s.slots, newest=0, length=s.slots)
    branch = Branch(q, Source(keys, ages=None), Source(values, ages=None), ring)
    out, _ = attend_streamed(program, branch, tile, in_time=False, s=s)
    return out


@triton.jit
def attend_streamed(
    program: Program, branch: Branch, tile: StreamTile, in_time: tl.constexpr, s: tl.constexpr
) -> tl.tuple:
    """Attend with each slot over its own entry of each frame. Returns the output and the base-2 log-sum-exp."""
    inside = (tile.slot < s.slots) & (tile.column < s.head_dim)
    q = load(branch.query, 0, tile.slot, tile.column, inside).to(tl.float32) * (program.scale * LOG2_E)
    softmax = OnlineSoftmax(
        max_logit=tl.full(tile.slot.shape, LOWEST, tl.float32),
        weight_sum=tl.zeros(tile.slot.shape, tl.float32),
        value_sum=tl.zeros_like(q),
    )
    if in_time:
        # Deep passes hide the latency of a long ring. A shallow last pass spares a short ring their idle steps.
        frames_per_pass: tl.constexpr = s.depth * s.splits
        deep_frames = tl.maximum(branch.ring.filled - s.last_depth * s.splits, 0)
        for start in range(0, deep_frames, frames_per_pass):
            softmax = _stream_pass(softmax, program, branch, tile, q, start, s.depth, in_time, s)
        done = tl.cdiv(deep_frames, frames_per_pass) * frames_per_pass
        if done < branch.ring.filled:
            softmax = _stream_pass(softmax, program, branch, tile, q, done, s.last_depth, in_time, s)
    else:
        for start in range(0, s.slots, s.space_depth * s.splits):
            softmax = _stream_pass(softmax, program, branch, tile, q, start, s.space_depth, in_time, s)
    return _finish(_merge_splits(softmax, s) if s.splits > 1 else softmax)


@triton.jit
def _stream_pass(
    softmax: OnlineSoftmax,
    program: Program,
    branch: Branch,
    tile: StreamTile,
    q: tl.tensor,
    start: tl.tensor,
    depth: tl.constexpr,
    in_time: tl.constexpr,
    s: tl.constexpr,
) -> OnlineSoftmax:
    """Add the `depth * s.splits` frames from `start` on to the softmax. `q` is already scaled."""
    first_frame = start + tile.split
    # In space the "frames" are slots, which the mask may hide. A hidden slot still sees its own past.
    flags = program.slot_mask if s.has_slot_mask and not in_time else None
    visible = frames_below(branch.ring.filled, first_frame, depth, flags, s)
    k = load_frames(branch.key, branch.ring, first_frame, tile, visible, s)
    v = load_frames(branch.value, branch.ring, first_frame, tile, visible, s)

    logits = ()
    max_logit = softmax.max_logit
    for step in tl.static_range(depth):
        logits += (tl.where(visible[step], tl.sum(q * k[step], 1, keep_dims=True), float("-inf")),)
        max_logit = tl.maximum(max_logit, logits[step])

    decay = tl.exp2(softmax.max_logit - max_logit)  # moves the earlier sums to the new maximum
    weight_sum = softmax.weight_sum * decay
    value_sum = softmax.value_sum * decay
    for step in tl.static_range(depth):
        weight = tl.exp2(logits[step] - max_logit)
        weight_sum += weight
        if s.has_dropout:
            weight *= weight_dropout(program, tile.slot, first_frame + step * s.splits, in_time, s)
        value_sum += weight * v[step]
    return OnlineSoftmax(max_logit, weight_sum, value_sum)


@triton.jit
def _merge_splits(softmax: OnlineSoftmax, s: tl.constexpr) -> OnlineSoftmax:
    """Combine the softmaxes of each slot's splits: from `s.rows * s.splits` rows to `s.rows`."""
    max_of_split = by_split(softmax.max_logit, s)
    max_logit = tl.max(max_of_split, 1)
    decay = tl.exp2(max_of_split - max_logit[:, None, :])
    value_sum = tl.sum(by_split(softmax.value_sum, s) * decay, 1)
    weight_sum = tl.sum(by_split(softmax.weight_sum, s) * decay, 1)
    return OnlineSoftmax(max_logit, weight_sum, value_sum)


@triton.jit
def _attend_shared(
    program: Program, branch: Branch, slot: tl.tensor, in_time: tl.constexpr, s: tl.constexpr
) -> tl.tuple:
    """Attend over every slot of every frame of the ring. Returns the output and the base-2 log-sum-exp."""
    column = tl.arange(0, s.padded_head_dim)[None, :]
    max_logit = tl.full((s.rows, 1), LOWEST, tl.float32)
    weight_sum = tl.zeros((s.rows, 1), tl.float32)
    value_sum = tl.zeros((s.rows, s.padded_head_dim), tl.float32)
    for start in range(0, branch.ring.filled * s.slots, s.key_block):
        key = start + tl.arange(0, s.key_block)
        keys = shared_keys(program, branch.ring, key, s)
        mask = keys.visible[:, None] & (column < s.head_dim)
        v = load_entries(branch.value, branch.ring, keys.frame[:, None], keys.slot[:, None], column, mask)
        logits = shared_logits(program, branch, slot, keys, s)

        new_max = tl.maximum(max_logit, tl.max(logits, 1, keep_dims=True))
        weights = tl.exp2(logits - new_max)
        decay = tl.exp2(max_logit - new_max)  # moves the earlier sums to the new maximum
        weight_sum = weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
        if s.has_dropout:
            weights *= weight_dropout(program, slot[:, None], key[None, :], in_time, s)
        if s.windowed:
            # 0 * NaN is NaN, so a value that is not finite would reach rows outside its window. Take it out of the
            # matmul, and give NaN only to the rows that see it.
            not_finite = ~(tl.abs(v.to(tl.float32)) < float("inf"))
            sees_it = dot(tl.where(logits == float("-inf"), 0.0, 1.0), not_finite.to(tl.float32), s) > 0
            value_sum = tl.where(sees_it, float("nan"), value_sum)
            v = tl.where(not_finite, 0.0, v)
        value_sum = value_sum * decay + dot(weights, v, s)
        max_logit = new_max
    return _finish(OnlineSoftmax(max_logit, weight_sum, value_sum))


@triton.jit
def _finish(softmax: OnlineSoftmax) -> tl.tuple:
    """The weighted mean of the values, and the base-2 log-sum-exp. A row with nothing to attend to gets zeros."""
    weight_sum = tl.where(softmax.weight_sum == 0, 1.0, softmax.weight_sum)
    return softmax.value_sum * (1 / weight_sum), softmax.max_logit + tl.log2(weight_sum)
