"""Hands the block's tensors to the C++ kernels. The interface is that of `triton_backend`."""

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.layout_cache import Tensors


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    return _matmul(x, weight, bias, x.new_empty(x.shape[0], weight.shape[0]), b_transposed=True, relu=relu)


def input_grad(d_out: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    out = d_out.new_empty(d_out.shape[0], weight.shape[1]) if onto is None else onto
    return _matmul(d_out, weight, None, out, adds=onto is not None)


def weight_grad(d_out: Tensor, x: Tensor) -> Tensor:
    return _matmul(d_out, x, None, x.new_empty(d_out.shape[1], x.shape[1]), a_transposed=True)


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    a_transposed: bool = False,
    b_transposed: bool = False,
    adds: bool = False,
    relu: bool = False,
) -> Tensor:
    _cpu.matmul((a, b, bias, out), a_transposed, b_transposed, adds, relu, torch.get_num_threads())
    return out
