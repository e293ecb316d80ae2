"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.runtime.dropout import threshold_and_gain
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._numbers = options.scale_for(inputs.q.shape[2]), *threshold_and_gain(options.dropout_p)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        _cpu.ragged_forward((*inputs, outputs[0]), *self._numbers, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        _cpu.ragged_backward((*inputs, output_grads[0], *input_grads[:3]), *self._numbers, torch.get_num_threads())
