"""Folds the features' layer norm into the slots' rows: the queries, and in the backward pass the output's gradient.

This needs whole rows. The kernels over positions do it themselves if a row is one chunk. Otherwise each of their
programs would repeat it, so `fold_kernel` does it first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.ops.slot.triton_sums import inverse_of_total
from statm_kernels.runtime.triton_common import Rows, load_rows


class Folded(NamedTuple):
    """Rows as functions of a standardised feature x: factors . x + offset."""

    factors: tl.tensor  # [rows, columns]
    offsets: tl.tensor  # [rows, 1]


@triton.jit
def _beside(rows: Rows, vector: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`vector`, read once for each row. Broadcasting it would take a trip through shared memory."""
    return load_rows(Rows(vector, rows.exist), column, s.width).to(tl.float32)


@triton.jit
def fold_norm(rows: Rows, norm_weight: tl.tensor, norm_bias: tl.tensor, column: tl.tensor, s: tl.constexpr) -> Folded:
    """row . norm(x). A standardised x sums to 0, so the factors may be centred; its gradient is then centred too."""
    factors = load_rows(rows, column, s.width)
    offsets = tl.zeros(rows.exist.shape, tl.float32)
    if s.normed:
        offsets = tl.sum(factors * _beside(rows, norm_bias, column, s), 1, keep_dims=True)
        factors = factors * _beside(rows, norm_weight, column, s)
        factors = tl.where(column < s.width, factors - tl.sum(factors, 1, keep_dims=True) * (1 / s.width), 0.0)
    return Folded(factors, offsets)


@triton.jit
def fold_gradient(
    grad_output: tl.tensor, saved: tl.tensor, row: tl.tensor, active: tl.tensor,
    norm_weight: tl.tensor, norm_bias: tl.tensor, total_epsilon: tl.tensor, column: tl.tensor,
    s: tl.constexpr,
) -> Folded:  # fmt: skip
    """grad_mean . (value - mean), which is the gradient of a weight times its slot's total. `row` is [rows, 1]."""
    factors, offsets = fold_norm(Rows(grad_output + row * s.width, active), norm_weight, norm_bias, column, s)
    means = Rows(saved + row * s.pitch, active)
    total = tl.load(means.pointers + s.width, active, other=1.0)
    offsets *= total_epsilon * inverse_of_total(total, total_epsilon)
    return Folded(factors, offsets - tl.sum(factors * load_rows(means, column, s.width), 1, keep_dims=True))


@triton.jit
def _store(
    folded: Folded, factors: tl.tensor, offsets: tl.tensor, index: tl.tensor, column: tl.tensor, s: tl.constexpr
) -> None:
    tl.store(factors + index * s.pitch + column, folded.factors, column < s.width)
    tl.store(offsets + index, folded.offsets)


@triton.jit
def fold_kernel(
    q: tl.tensor, norm_weight: tl.tensor, norm_bias: tl.tensor, slot_mask: tl.tensor,
    grad_output: tl.tensor, saved: tl.tensor, factors: tl.tensor, offsets: tl.tensor,
    q_strides: tl.tuple, mask_stride: tl.tensor, total_epsilon: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Write one slot's `factors`, [B, N, 2, pitch], and `offsets`, [B, N, 2]: its query's, and then its gradient's."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
    sample = tl.program_id(0).to(tl.int64) // s.slots
    slot = row - sample * s.slots
    column = tl.arange(0, s.padded_width)[None, :]
    active = slot < s.slots
    if s.has_slot_mask:
        active = tl.load(slot_mask + sample * mask_stride + slot) != 0
    sample_stride, slot_stride = q_strides
    query = fold_norm(Rows(q + sample * sample_stride + slot * slot_stride, active), norm_weight, norm_bias, column, s)
    _store(query, factors, offsets, 2 * row, column, s)
    if s.backward:
        gradient = fold_gradient(grad_output, saved, row, active, norm_weight, norm_bias, total_epsilon, column, s)
        _store(gradient, factors, offsets, 2 * row + 1, column, s)
