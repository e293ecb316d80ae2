"""A linear layer's three matmuls in float32, without autograd. Other ops' C++ backends build on them too."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.linear.op import Inputs, Options
from statm_kernels.runtime import backend
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `LinearOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._relu = options.relu

    def forward(self, inputs: Inputs, outputs: list[Tensor], saved: list[Tensor]) -> None:
        x, weight, bias = inputs
        (out,) = outputs
        linear(_rows(x), weight, bias, self._relu, out=_rows(out))

    def backward(
        self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        x, weight, _ = inputs
        (grad_output,) = grad_outputs
        grad_x, grad_weight, grad_bias = grad_inputs
        if self._relu:
            (out,) = saved
            grad_output = torch.ops.aten.threshold_backward(grad_output, out, 0).contiguous()
        grad_output = _rows(grad_output)
        if grad_x is not None:
            input_grad(grad_output, weight, out=_rows(grad_x))
        if grad_weight is not None:
            weight_grad(grad_output, _rows(x), out=grad_weight)
        if grad_bias is not None:
            torch.sum(grad_output, 0, out=grad_bias)


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.view(-1, x.shape[-1])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias` for `x` of [rows, inputs], and then a ReLU if asked for."""
    if out is None:
        out = x.new_empty(x.shape[0], weight.shape[0])
    _matmul(x, weight, bias, out, b_transposed=True, relu=relu)
    return out


def input_grad(
    grad_output: Tensor, weight: Tensor, accumulate_into: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`grad_output @ weight`. It is added to `accumulate_into`, in place, if that is given."""
    if accumulate_into is not None:
        _matmul(grad_output, weight, None, accumulate_into, accumulate=True)
        return accumulate_into
    if out is None:
        out = grad_output.new_empty(grad_output.shape[0], weight.shape[1])
    _matmul(grad_output, weight, None, out)
    return out


def weight_grad(
    grad_output: Tensor, x: Tensor, accumulate_into: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`grad_output.T @ x`. It is added to `accumulate_into`, in place, if that is given."""
    if accumulate_into is not None:
        _matmul(grad_output, x, None, accumulate_into, a_transposed=True, accumulate=True)
        return accumulate_into
    if out is None:
        out = x.new_empty(grad_output.shape[1], x.shape[1])
    _matmul(grad_output, x, None, out, a_transposed=True)
    return out


def prepared_linear(
    x: Tensor, weight: Tensor, bias: Tensor, out: Tensor, *, accumulate: bool = False, relu: bool = False
) -> Callable[[], None]:
    """`linear` on these buffers, as a call with no Python in it. With `accumulate` it adds to `out`."""
    if not backend.own_matmul_enabled():
        return partial(_torch_matmul, x, weight.T, bias, out, accumulate, relu)
    a_transposed, b_transposed = False, True
    tensors = (x, weight, bias, out)
    return partial(_cpu.matmul, tensors, a_transposed, b_transposed, accumulate, relu, torch.get_num_threads())


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    a_transposed: bool = False,
    b_transposed: bool = False,
    accumulate: bool = False,
    relu: bool = False,
) -> None:
    if backend.own_matmul_enabled():
        _cpu.matmul((a, b, bias, out), a_transposed, b_transposed, accumulate, relu, torch.get_num_threads())
    else:
        _torch_matmul(a.T if a_transposed else a, b.T if b_transposed else b, bias, out, accumulate, relu)


@torch.no_grad()
def _torch_matmul(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, accumulate: bool, relu: bool) -> None:
    # With beta=0, what `out` held is ignored, NaN included.
    out.addmm_(a, b, beta=int(accumulate))
    if bias is not None:
        out.add_(bias)
    if relu:
        out.relu_()
