"""The kernels between the composed rollout's matmuls: residuals, norms, the ReLU and dropout.

The residual stream `x` is [rows, width] in float32, and is updated in place, as is its gradient.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import Dropout, dropout_factor, standardise, standardise_backward


@dataclass(frozen=True)
class RowwiseSettings:
    """The kernels' `s`."""

    width: int
    columns: int  # per tile; a norm's tile holds whole rows
    rows: int  # per program
    warps: int
    has_dropout: bool
    adds: bool = True  # False starts the residual stream
    normalises: bool = True  # False ends it
    fuses: bool = False  # else threads that hold the same sum differ in its last bit, and either may be stored


@triton.jit
def _rows_of_program(s: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * s.rows + tl.arange(0, s.rows)[:, None]


@triton.jit
def residual_kernel(
    branch: tl.tensor, seed: tl.tensor, x: tl.tensor, out: tl.tensor, rstd: tl.tensor,
    rows: tl.tensor, eps: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`x += dropout(branch)`, and `out = standardise(x)`."""
    row = _rows_of_program(s)
    column = tl.arange(0, s.columns)[None, :]
    cell = row * s.width + column
    inside = (row < rows) & (column < s.width)
    total = tl.load(branch + cell, inside, other=0.0).to(tl.float32)
    if s.has_dropout:
        total *= dropout_factor(Dropout(seed, dropout_threshold, dropout_rescale), row, column)
    if s.adds:
        total += tl.load(x + cell, inside, other=0.0)
    if s.normalises:
        tl.debug_barrier()  # several threads may hold one cell, and all must have read it
        tl.store(x + cell, total, inside)
        total, row_rstd = standardise(total, column, s.width, eps)
        tl.store(rstd + row, row_rstd, row < rows)
    tl.store(out + cell, total, inside)


@triton.jit
def residual_backward_kernel(
    grad_out: tl.tensor, seed: tl.tensor, out: tl.tensor, rstd: tl.tensor, grad_x: tl.tensor, grad_branch: tl.tensor,
    rows: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """Add what `grad_out` gives to `grad_x`, which at the stream's end starts here, and write `grad_branch`."""
    row = _rows_of_program(s)
    column = tl.arange(0, s.columns)[None, :]
    cell = row * s.width + column
    inside = (row < rows) & (column < s.width)
    grad = tl.load(grad_out + cell, inside, other=0.0).to(tl.float32)
    if s.normalises:
        x_hat = tl.load(out + cell, inside, other=0.0).to(tl.float32)
        grad = standardise_backward(grad, x_hat, tl.load(rstd + row, row < rows, other=0.0), s.width)
        grad += tl.load(grad_x + cell, inside, other=0.0)
    if s.adds:
        tl.debug_barrier()  # as in the forward kernel
        tl.store(grad_x + cell, grad, inside)
    if s.has_dropout:
        grad *= dropout_factor(Dropout(seed, dropout_threshold, dropout_rescale), row, column)
    tl.store(grad_branch + cell, grad, inside)


@triton.jit
def relu_kernel(
    up: tl.tensor, seed: tl.tensor, hidden: tl.tensor,
    rows: tl.tensor, dropout_threshold: tl.tensor, dropout_rescale: tl.tensor,
    s: tl.constexpr,
) -> None:  # fmt: skip
    """`hidden = dropout(relu(up))`."""
    row = _rows_of_program(s)
    for start in range(0, s.width, s.columns):
        column = start + tl.arange(0, s.columns)[None, :]
        cell = row * s.width + column
        inside = (row < rows) & (column < s.width)
        value = tl.load(up + cell, inside, other=0.0).to(tl.float32)
        value = tl.where(value < 0, 0.0, value)  # NaN stays NaN
        if s.has_dropout:
            value *= dropout_factor(Dropout(seed, dropout_threshold, dropout_rescale), row, column)
        tl.store(hidden + cell, value, inside)
