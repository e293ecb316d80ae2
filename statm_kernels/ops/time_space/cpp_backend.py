"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from statm_kernels import _cpu  # type: ignore[attr-defined]
from statm_kernels.ops.dropout import threshold_and_gain
from statm_kernels.ops.fused_op import Tensors
from statm_kernels.ops.time_space.arguments import Inputs, Options


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        scale = options.scale_for(inputs.query.shape[-1])
        self._options = (
            options.temporal == "as",
            scale,
            *threshold_and_gain(options.dropout_p),
            bool(options.separate),
        )

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        capsules = [x if x is None else to_dlpack(x) for x in (*inputs, *outputs)]
        _cpu.time_space_forward(capsules, *self._options, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        capsules = [x if x is None else to_dlpack(x) for x in (*inputs, *output_grads, *input_grads)]
        _cpu.time_space_backward(capsules, *self._options, torch.get_num_threads())
