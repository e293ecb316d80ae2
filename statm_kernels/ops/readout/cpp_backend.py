"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.readout.op import Inputs, Options, finish_grads
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._spans, self._partial_sums = inputs.spans, inputs.partial_sums.allocator(inputs.x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        _cpu.readout_forward((*inputs, outputs[0]), self._spans, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        sums = self._partial_sums()
        _cpu.readout_backward((*inputs, output_grads[0], input_grads[0], sums), self._spans, torch.get_num_threads())
        finish_grads(sums, output_grads[0], input_grads)
