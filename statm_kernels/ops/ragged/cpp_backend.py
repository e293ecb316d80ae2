"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `RaggedOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        scale = options.scale_for(inputs.q.shape[-1])
        self._options = (scale, *dropout_threshold_and_scale(options.dropout_p))

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        _cpu.ragged_forward((*inputs, *outputs), *self._options, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        grad_q, grad_k, grad_v, *_ = grad_inputs
        _cpu.ragged_backward((*inputs, *grad_outputs, grad_q, grad_k, grad_v), *self._options, torch.get_num_threads())
