"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.dropout import threshold_and_gain
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool, *layouts: Tensor) -> None:
        scale = options.scale_for(inputs.query.shape[-1])
        dropout = threshold_and_gain(options.dropout_p)
        self._options = (options.temporal == "as", scale, *dropout, bool(options.separate), options.window)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        _cpu.time_space_forward((*inputs, *outputs), *self._options, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        _cpu.time_space_backward((*inputs, *output_grads, *input_grads), *self._options, torch.get_num_threads())
