"""Ragged attention's forward kernel: FlashAttention's online softmax, over the steps of `triton_tiles.py`.

A program writes a span of the head's columns, with one walk over the keys for each chunk of it. It holds the last
step's logits, so tiny groups, whose walk is one step, compute them only once.
"""

import triton
import triton.language as tl

from statm_kernels.ops.ragged.triton_tiles import (
    Groups,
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
    weight_dropout,
)
from statm_kernels.runtime.triton_common import LOG2_E, LOWEST, Dropout, dot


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
    tile, partners = locate(tl.program_id(0), Groups(q_offsets, queries), Groups(k_offsets, keys), groups, s)
    if is_spare(partners, s):
        return
    head, query, exists, first_column = tile
    dropout = Dropout(seed, dropout_threshold, dropout_rescale)
    query_rows = hold(strided_rows(q, q_strides, head, query, exists), s)
    dots = tl.zeros((s.tile, s.step), tl.float32)
    held = -1  # the step that `dots` is of
    # Addresses that are hoisted out of these loops would fill the registers.
    for chunk in tl.range(0, s.span, s.chunk, disable_licm=True):
        column = first_column + chunk
        max_logit = tl.full((s.tile, 1), LOWEST, tl.float32)
        weight_sum = tl.zeros((s.tile, 1), tl.float32)
        value_sum = tl.zeros((s.tile, s.chunk), tl.float32)
        length = partners.tile_end - partners.tile_first
        for walked in tl.range(0, length, s.step, num_stages=s.walk_stages, disable_licm=not s.holds_rows):
            step = step_after(walked, partners, s)
            values = load_chunk(strided_rows(v, v_strides, head, step.down, step.exists), column, s)
            if s.span == s.chunk or walked != held:
                dots = dot_rows(query_rows, strided_rows(k, k_strides, head, step.down, step.exists), s)
                held = walked
            logits = dots * (scale * LOG2_E)
            if not s.by_group:
                # NaN for a key whose value is not finite, and otherwise 0. By its logit it reaches its group alone.
                logits += tl.sum(values.to(tl.float32) * 0.0, 1)[None, :]
            logits = tl.where(step.visible, logits, float("-inf"))

            new_max = tl.maximum(max_logit, tl.max(logits, 1, keep_dims=True))
            weights = tl.exp2(logits - new_max)
            decay = tl.exp2(max_logit - new_max)
            max_logit = new_max
            weight_sum = weight_sum * decay + tl.sum(weights, 1, keep_dims=True)
            value_sum *= decay
            weights *= weight_dropout(dropout, head, query, step.across, s)
            value_sum += dot(weights, finite(values, s), s)
        weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
        store_chunk(dense_rows(out, head, query, exists, s), column, value_sum * (1 / weight_sum), s)
        if s.training:
            logsumexp = max_logit + tl.log2(weight_sum)
            tl.store(logsumexps + row_number(head, query, s), logsumexp, exists & (column == 0))
