"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.readout.op import Inputs, Options, finish_grads
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `ReadoutOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._spans = inputs.spans
        self._new_partial_sums = inputs.partial_sums.allocator(inputs.x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        _cpu.readout_forward((*inputs, *outputs), self._spans, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        (grad_output,) = grad_outputs
        grad_x, *_ = grad_inputs
        partial_sums = self._new_partial_sums()
        _cpu.readout_backward((*inputs, grad_output, grad_x, partial_sums), self._spans, torch.get_num_threads())
        finish_grads(partial_sums, grad_output, grad_inputs)
