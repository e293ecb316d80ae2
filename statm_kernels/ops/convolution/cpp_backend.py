"""Hands tensors to the C++ Winograd kernels, which take images as [B, H, W, C]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.convolution.op import Inputs, Options
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `WinogradOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._relu = options.relu

    def forward(self, inputs: Inputs, outputs: list[Tensor], saved: list[Tensor]) -> None:
        x, weight, bias = inputs
        (out,) = outputs
        _convolve(x, out, _rotate_axes(weight, 1), bias, relu=self._relu)

    def backward(
        self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        x, weight, _ = inputs
        (grad_output,) = grad_outputs
        grad_x, grad_weight, grad_bias = grad_inputs
        relu_output = saved[0].contiguous(memory_format=torch.channels_last) if self._relu else None

        if grad_weight is not None or grad_bias is not None:
            # The kernel computes both, and takes the gradient back through the ReLU on its way.
            grad_taps = x.new_empty(*weight.shape[1:], len(weight))
            grad_bias = x.new_empty(len(weight)) if grad_bias is None else grad_bias
            grad_before_relu = torch.empty_like(grad_output) if self._relu else None
            relu_tensors = (_pixels(relu_output), _pixels(grad_before_relu))
            tensors = (_pixels(x), _pixels(grad_output), grad_taps, grad_bias, *relu_tensors)
            _cpu.convolve_weight_grads(tensors, torch.get_num_threads())
            if grad_weight is not None:
                _rotate_axes(grad_taps, 3, out=grad_weight)
            if grad_before_relu is not None:
                grad_output = grad_before_relu
        elif relu_output is not None:
            grad_output = torch.ops.aten.threshold_backward(grad_output, relu_output, 0)

        if grad_x is not None:
            _convolve(grad_output, grad_x, _rotate_axes(weight, 2), None, mirrored=True)


def _convolve(
    x: Tensor, out: Tensor, taps: Tensor, bias: Tensor | None, relu: bool = False, mirrored: bool = False
) -> None:
    _cpu.convolve((_pixels(x), _pixels(out), taps, bias), relu, mirrored, torch.get_num_threads())


def _pixels(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.permute(0, 2, 3, 1)


def _rotate_axes(x: Tensor, count: int, out: Tensor | None = None) -> Tensor:
    """A contiguous copy, with the first `count` axes moved to the end."""
    if out is None:
        out = x.new_empty(*x.shape[count:], *x.shape[:count])
    matrix = x.contiguous().view(x.shape[:count].numel(), -1)
    _cpu.transpose_matrix((matrix, out.view(-1, len(matrix))), torch.get_num_threads())
    return out
