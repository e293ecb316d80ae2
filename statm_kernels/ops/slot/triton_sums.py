"""The small Triton kernels that add up slot attention's partial sums, in a fixed order.

`partial_sums` is [B, spans, N, pitch]. A row has E sums, then one total, then padding that keeps the next row aligned.
A kernel reads `step` rows at a time, which is at most `s.rows`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import load_vector


class SlotSums(NamedTuple):
    """One program's columns of one slot, summed over the spans."""

    row: tl.tensor  # among the slots of all samples
    column: tl.tensor  # [1, columns]
    sums: tl.tensor  # [1, columns]
    total: tl.tensor  # [1, 1]


@triton.jit
def inverse_of_total(total: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    """What turns a slot's weighted sum into its mean."""
    return 1 / tl.where(total + epsilon == 0, 1.0, total + epsilon)


@triton.jit
def _sum_spans(partial_sums: tl.tensor, spans: tl.tensor, step: tl.tensor, s: tl.constexpr) -> SlotSums:
    row = tl.program_id(0) // s.parts
    column = tl.program_id(0) % s.parts * s.columns + tl.arange(0, s.columns)[None, :]
    first_span = (row // s.slots).to(tl.int64) * spans
    sums = tl.zeros((s.rows, s.columns), tl.float32)
    totals = tl.zeros((s.rows, 1), tl.float32)
    for start in range(0, spans, step):
        span = start + tl.arange(0, s.rows)[:, None]
        exists = span < tl.minimum(start + step, spans)
        pointers = partial_sums + ((first_span + span) * s.slots + row % s.slots) * s.pitch
        sums += tl.load(pointers + column, exists & (column < s.width), other=0.0)
        totals += tl.load(pointers + s.width, exists, other=0.0)
    return SlotSums(row.to(tl.int64), column, tl.sum(sums, 0, keep_dims=True), tl.sum(totals, 0, keep_dims=True))


@triton.jit
def mean_kernel(
    out: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, partial_sums: tl.tensor, saved: tl.tensor,
    spans: tl.tensor, step: tl.tensor, total_epsilon: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `out`, and `saved`, [B, N, pitch]: each slot's mean before the norm's weight and bias, and its total."""
    row, column, sums, total = _sum_spans(partial_sums, spans, step, s)
    inverse_total = inverse_of_total(total, total_epsilon)
    mean = sums * inverse_total
    if s.training:
        saved_row = saved + row * s.pitch
        tl.store(saved_row + column, mean, column < s.width)
        tl.store(saved_row + s.width + column, total, s.width + column < s.pitch)
    if s.normed:
        mean *= load_vector(norm_weight, column, s.width)
        mean += total * inverse_total * load_vector(norm_bias, column, s.width)
    tl.store(out + row * s.width + column, mean, column < s.width)


@triton.jit
def query_grad_kernel(
    q: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    grad_output: tl.tensor, grad_q: tl.tensor, saved: tl.tensor, partial_sums: tl.tensor, norm_terms: tl.tensor,
    q_strides: tl.tuple, mask_stride: tl.tensor, spans: tl.tensor, step: tl.tensor, total_epsilon: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write `grad_q`, and `norm_terms`, [B, N, 2, E]: each slot's part of the gradients of the norm's weight, bias."""
    row, column, grad_query, grad_offset = _sum_spans(partial_sums, spans, step, s)
    inside = column < s.width
    if s.normed:
        sample = row // s.slots
        slot = row % s.slots
        shown = inside
        if s.has_slot_mask:
            shown &= tl.load(slot_mask + sample * mask_stride + slot) != 0
        sample_stride, slot_stride = q_strides
        query = tl.load(q + sample * sample_stride + slot * slot_stride + column, shown, other=0.0)
        grad_mean = tl.load(grad_output + row * s.width + column, shown, other=0.0)
        mean = load_vector(saved + row * s.pitch, column, s.width)
        total = tl.load(saved + row * s.pitch + s.width)
        bias_share = total * inverse_of_total(total, total_epsilon)
        weight = load_vector(norm_weight, column, s.width)
        bias = load_vector(norm_bias, column, s.width)
        cells = norm_terms + row * (2 * s.width) + column
        tl.store(cells, query * grad_query + grad_mean * mean, inside)
        tl.store(cells + s.width, query * grad_offset + grad_mean * bias_share, inside)
        grad_query = grad_query * weight + grad_offset * bias
    tl.store(grad_q + row * s.width + column, grad_query, inside)


@triton.jit
def norm_grad_kernel(
    grad_norm_weight: tl.tensor, grad_norm_bias: tl.tensor, norm_terms: tl.tensor, count: tl.tensor, step: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Add up `norm_terms`, [count, 2, E]. A program takes some columns of the weight's, or of the bias's."""
    is_bias = tl.program_id(0) // s.parts
    column = tl.program_id(0) % s.parts * s.columns + tl.arange(0, s.columns)[None, :]
    sums = tl.zeros((s.rows, s.columns), tl.float32)
    for start in range(0, count, step):
        row = start + tl.arange(0, s.rows)[:, None].to(tl.int64)
        exists = row < tl.minimum(start + step, count)
        sums += tl.load(norm_terms + (2 * row + is_bias) * s.width + column, exists & (column < s.width), other=0.0)
    cells = tl.where(is_bias == 0, grad_norm_weight, grad_norm_bias) + column
    tl.store(cells, tl.sum(sums, 0, keep_dims=True), column < s.width)
