"""Hands tensors to the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.ops.slot.op import OP
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    """The kernels of `SlotOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._numbers = options.numbers(inputs.q.shape[-1])
        self._returns_masks = options.return_masks
        # The forward kernel needs this buffer even when nothing is saved.
        (means_and_totals,) = OP.saved(inputs, options, "cpp")
        self._new_means_and_totals = means_and_totals.allocator(inputs.q.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        updates, masks = outputs if self._returns_masks else (*outputs, None)
        (means_and_totals,) = saved or [self._new_means_and_totals()]
        _cpu.slot_forward((*inputs, updates, masks, means_and_totals), *self._numbers, torch.get_num_threads())

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        grad_updates, grad_masks = grad_outputs if self._returns_masks else (*grad_outputs, None)
        *grads, _no_grad_slot_mask = grad_inputs
        tensors = (*inputs, grad_updates, grad_masks, *saved, *grads)
        _cpu.slot_backward(tensors, *self._numbers, torch.get_num_threads())
