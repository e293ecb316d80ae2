"""A linear layer's three matrix products on the C++ kernel, in float32."""

import torch
from torch import Tensor

from statm_kernels import _cpu


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, *, out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0]) if out is None else out
    return _matmul(x, weight, bias, out, b_transposed=True, relu=relu)


def input_grad(d_out: Tensor, weight: Tensor, onto: Tensor | None = None, *, out: Tensor | None = None) -> Tensor:
    """Added to `onto`, if that is given."""
    if onto is not None:
        return _matmul(d_out, weight, None, onto, adds=True)
    return _matmul(d_out, weight, None, d_out.new_empty(d_out.shape[0], weight.shape[1]) if out is None else out)


def weight_grad(d_out: Tensor, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _matmul(d_out, x, None, x.new_empty(d_out.shape[1], x.shape[1]) if out is None else out, a_transposed=True)


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    a_transposed: bool = False,
    b_transposed: bool = False,
    adds: bool = False,
    relu: bool = False,
) -> Tensor:
    _cpu.matmul((a, b, bias, out), a_transposed, b_transposed, adds, relu, torch.get_num_threads())
    return out
