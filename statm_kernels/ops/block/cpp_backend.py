"""Hands the block's tensors to the C++ kernels. The interface is that of `triton_backend`."""

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.linear.cpp_backend import input_grad, linear, weight_grad
from statm_kernels.runtime.layout_cache import Tensors

__all__ = ["Norm", "Rollout", "Step", "input_grad", "linear", "weight_grad"]


class Rollout:
    def __init__(self, problem: Problem, clip_strides: tuple[int, ...], frames: int, steps: int, length: int) -> None:
        self._options = problem.pre_norm, problem.single_residual, problem.eps

    def __call__(self, clip: Tensor, ring: Tensors, slot_mask: Tensor | None, weights: Tensors, out: Tensor) -> None:
        if clip.ndim == 3:
            clip, out = clip.unsqueeze(1), out.unsqueeze(1)
        _cpu.rollout((*ring, slot_mask, clip, out, *weights), *self._options, torch.get_num_threads())


class Step:
    def __init__(self, problem: Problem, old_length: int, length: int) -> None:
        pass

    def forward(self, packed: Tensor, old: Tensors, slot_mask: Tensor | None, new: Tensors, attended: Tensors) -> None:
        _cpu.step_forward((*new, slot_mask, packed, *old, *attended), torch.get_num_threads())

    def backward(
        self,
        packed: Tensor,
        ring: Tensors,
        slot_mask: Tensor | None,
        kept: Tensor | None,
        given: Tensors,
        found: Tensors,
    ) -> None:
        _cpu.step_backward((*ring, slot_mask, packed, *given, *found), torch.get_num_threads())


class Norm:
    def __init__(self, problem: Problem, rows: int, paired: bool) -> None:
        self._eps, self.parts = problem.eps, min(1 + rows // 64, 64)

    def forward(self, tensors: Tensors) -> None:
        _cpu.norm_forward(tensors, self._eps, torch.get_num_threads())

    def backward(self, tensors: Tensors) -> None:
        _cpu.norm_backward(tensors, self._eps, torch.get_num_threads())
