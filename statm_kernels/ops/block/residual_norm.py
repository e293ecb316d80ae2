"""A residual connection and its layer norm as one kernel each way, for one or two branches on the same input.

    out = sum over branches of LayerNorm(x + y + linear_bias)

`y` comes from a linear layer, whose bias is added here so that its gradient is summed with the norm's own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.block.interface import Backend
from statm_kernels.ops.block.problem import Problem
from statm_kernels.runtime.buffers import Buffer


class NormBranch(NamedTuple):
    """One branch's operands. All are None for an absent second branch."""

    y: Tensor | None = None  # [rows, D]
    linear_bias: Tensor | None = None  # [D]
    weight: Tensor | None = None  # the norm's
    bias: Tensor | None = None


class NormGrads(NamedTuple):
    """The results of `ResidualNorm.backward`."""

    x: Tensor
    ys: list[Tensor]  # one for each branch
    partial_sums: Tensor  # [parts, 3 * branches, D]: over `parts`, they add up to each linear_bias, weight and bias


_ABSENT = NormBranch()


class ResidualNorm:
    """The kernels for `rows` rows. With two branches, `x` is the block's input; with one, an earlier norm's output."""

    def __init__(self, backend: Backend, problem: Problem, rows: int, branches: int) -> None:
        self._paired = branches == 2
        self._kernels = backend.Norm(problem, rows, self._paired)
        x_dtype = problem.slot_dtype if self._paired else problem.out_dtype
        sums_shape = (self._kernels.parts, 3 * branches, problem.dim)
        self._new_grad_x = Buffer((rows, problem.dim), x_dtype).allocator(problem.device)
        self._new_grad_y = Buffer((rows, problem.dim), problem.dtype).allocator(problem.device)
        self._new_partial_sums = Buffer(sums_shape, torch.float32).allocator(problem.device)

    def forward(self, x: Tensor, first: NormBranch, second: NormBranch = _ABSENT, *, out: Tensor) -> None:
        """Write `out`, which like `x` is [rows, D]."""
        self._kernels.forward((x, *first, *second, out))

    def backward(self, x: Tensor, first: NormBranch, second: NormBranch = _ABSENT, *, grad_output: Tensor) -> NormGrads:
        """Compute the norms' statistics again, and from them the gradients."""
        grad_x = self._new_grad_x()
        grad_y = self._new_grad_y()
        grad_y2 = self._new_grad_y() if self._paired else None
        partial_sums = self._new_partial_sums()
        inputs = (x, first.y, first.linear_bias, first.weight, second.y, second.linear_bias, second.weight)
        self._kernels.backward((*inputs, grad_output, grad_x, grad_y, grad_y2, partial_sums))
        return NormGrads(grad_x, [grad_y] if grad_y2 is None else [grad_y, grad_y2], partial_sums)
