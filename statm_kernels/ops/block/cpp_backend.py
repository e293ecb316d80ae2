"""Hands the block's tensors to the C++ kernels. `interface.py` describes each class and method."""

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.block.interface import Attended, Ring, RingGrads
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.linear.cpp_backend import input_grad, linear, weight_grad
from statm_kernels.runtime.layout_cache import Tensors

__all__ = ["Norm", "Rollout", "Step", "fuses_inference", "input_grad", "linear", "weight_grad"]

_ROWS_PER_PART = 64
_MAX_PARTS = 64


def fuses_inference(problem: Problem) -> bool:
    """The C++ kernel takes a block of any size."""
    return True


class Rollout:
    """A `RolloutKernel`. It reads sizes and strides from its tensors."""

    def __init__(self, problem: Problem, clip_strides: tuple[int, ...], frames: int, steps: int, length: int) -> None:
        self._options = (problem.pre_norm, problem.single_residual, problem.eps)

    def __call__(self, clip: Tensor, ring: Tensors, slot_mask: Tensor | None, weights: Tensors, out: Tensor) -> None:
        if clip.ndim == 3:  # one frame
            clip = clip.unsqueeze(1)
            out = out.unsqueeze(1)
        _cpu.rollout((*ring, slot_mask, clip, out, *weights), *self._options, torch.get_num_threads())


class Step:
    """`StepKernels`. They read sizes from their tensors, and save nothing."""

    def __init__(self, problem: Problem, old_length: int, length: int) -> None:
        pass

    def forward(self, packed: Tensor, old: Ring, slot_mask: Tensor | None, new: Ring, attended: Attended) -> None:
        _cpu.step_forward((*new, slot_mask, packed, *old, *attended), torch.get_num_threads())

    def backward(
        self,
        packed: Tensor,
        new: Ring,
        slot_mask: Tensor | None,
        saved: Tensor | None,
        grad_attended: Attended,
        grad_new: RingGrads,
        grad_packed: Tensor,
        grad_old: RingGrads,
    ) -> None:
        tensors = (*new, slot_mask, packed, *grad_attended, *grad_new, grad_packed, *grad_old)
        _cpu.step_backward(tensors, torch.get_num_threads())


class Norm:
    """`NormKernels`."""

    def __init__(self, problem: Problem, rows: int, paired: bool) -> None:
        self._eps = problem.eps
        self.parts = min(1 + rows // _ROWS_PER_PART, _MAX_PARTS)

    def forward(self, tensors: Tensors) -> None:
        _cpu.norm_forward(tuple(tensors), self._eps, torch.get_num_threads())

    def backward(self, tensors: Tensors) -> None:
        _cpu.norm_backward(tuple(tensors), self._eps, torch.get_num_threads())
