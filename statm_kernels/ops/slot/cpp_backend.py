"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._numbers, self._masks = options.numbers(inputs.q.shape[-1]), options.return_masks
        batch, slots, width = inputs.q.shape
        self._unkept = Buffer((batch, slots, width + 1), torch.float32).allocator(inputs.q.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        tensors = (*inputs, outputs[0], outputs[1] if self._masks else None, kept[0] if kept else self._unkept())
        _cpu.slot_forward(tensors, *self._numbers, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        tensors = (*inputs, output_grads[0], output_grads[1] if self._masks else None, kept[0], *input_grads[:5])
        _cpu.slot_backward(tensors, *self._numbers, torch.get_num_threads())
