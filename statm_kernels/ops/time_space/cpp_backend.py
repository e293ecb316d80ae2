"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `TimeSpaceOp`; see `runtime.op.Kernels`.

    The fused block passes `layouts`, which only Triton's kernels need: these read the strides at each call.
    """

    def __init__(self, inputs: Inputs, options: Options, training: bool, *layouts: Tensor) -> None:
        all_slots = options.temporal == "as"
        scale = options.scale_for(inputs.query.shape[-1])
        dropout = dropout_threshold_and_scale(options.dropout_p)
        self._options = (all_slots, scale, *dropout, bool(options.separate), options.window)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        _cpu.time_space_forward((*inputs, *outputs), *self._options, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        _cpu.time_space_backward((*inputs, *grad_outputs, *grad_inputs), *self._options, torch.get_num_threads())
