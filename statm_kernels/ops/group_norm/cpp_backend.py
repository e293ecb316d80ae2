"""Hands tensors to the C++ kernels, which take images as [B, H * W, C]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.group_norm.fused import Inputs, Options
from statm_kernels.ops.group_norm.op import OP


class Kernels:
    """The kernels of `GroupNormOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._options = options
        (statistics,) = OP.saved(inputs, options, "cpp")
        self._new_statistics = statistics.allocator(inputs.x.device)

    def forward(self, inputs: Inputs, outputs: list[Tensor], saved: list[Tensor]) -> None:
        x, weight, bias, residual = inputs
        (out,) = outputs
        (statistics,) = saved or [self._new_statistics()]
        tensors = (_rows(x), weight, statistics, _rows(out), bias, _rows(residual))
        _cpu.group_norm_forward(tensors, self._options.eps, self._options.relu, torch.get_num_threads())

    def backward(
        self, inputs: Inputs, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Inputs
    ) -> None:
        x, weight, _, _ = inputs
        statistics, *outputs = saved
        (grad_output,) = grad_outputs
        grad_x, grad_weight, grad_bias, grad_residual = grad_inputs
        if self._options.relu:
            grad_sum = torch.empty_like(grad_output) if grad_residual is None else grad_residual
            grad_output = torch.ops.aten.threshold_backward(grad_output, *outputs, 0, grad_input=grad_sum)
        elif grad_residual is not None:
            grad_residual.copy_(grad_output)

        # Each image's share of the gradients of the weight and the bias.
        shares = x.new_empty(len(x), 2, len(weight))
        tensors = (_rows(x), weight, statistics.contiguous(), _rows(grad_output), _rows(grad_x), shares)
        relu = False  # done above
        _cpu.group_norm_backward(tensors, self._options.eps, relu, torch.get_num_threads())
        weight_total, bias_total = shares.sum(0)
        grad_weight.copy_(weight_total)
        grad_bias.copy_(bias_total)


def _rows(x: Tensor | None) -> Tensor | None:
    """A view of a channels-last image."""
    return None if x is None else x.permute(0, 2, 3, 1).flatten(1, 2)
