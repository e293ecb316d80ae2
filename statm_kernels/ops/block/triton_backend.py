"""Binds the block's Triton kernels to one problem. `interface.py` describes each class and method.

A `Launch` takes the dtypes of a kernel's pointers, its strides and its scalars, each in the order of its parameters.
The matmuls of a training step are cuBLAS's.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from statm_kernels.ops.block.interface import Attended, Ring, RingGrads
from statm_kernels.ops.block.problem import PROJECTIONS, Problem
from statm_kernels.ops.block.triton_rollout import Rollout
from statm_kernels.ops.block.triton_settings import attention_settings, fuses_inference, norm_settings
from statm_kernels.ops.block.triton_training import (
    norm_backward_kernel,
    norm_forward_kernel,
    step_backward_kernel,
    step_forward_kernel,
)
from statm_kernels.ops.time_space.op import saved_by_triton
from statm_kernels.runtime import compat
from statm_kernels.runtime.triton_launch import Launch

__all__ = ["Norm", "Rollout", "Step", "fuses_inference", "input_grad", "linear", "weight_grad"]

_MAX_NORM_PARTS = 1024


class _Strides(NamedTuple):
    """What the kernels' `strided_view` takes. A launch takes them as a plain tuple."""

    sample: int
    frame: int
    slot: int
    head: int


class Step:
    """`StepKernels`, from a ring of `old_length` positions to one of `length`."""

    def __init__(self, problem: Problem, old_length: int, length: int) -> None:
        self._problem = problem
        self._length = length
        row = problem.qkv_dim
        frame = problem.slots * row
        head = problem.head_dim
        self._packed_strides = _Strides(sample=PROJECTIONS * frame, frame=0, slot=PROJECTIONS * row, head=head)
        self._ring_strides = _Strides(sample=length * frame, frame=frame, slot=row, head=head)
        self._out_strides = _Strides(sample=frame, frame=0, slot=row, head=head)
        self._new_saved = saved_by_triton(*problem.frame).allocator(problem.device)
        self.forward_launch = self._forward_launch(old_length)
        self.backward_launch = cache(self._backward_launch)

    def _forward_launch(self, old_length: int) -> Launch:
        problem = self._problem
        settings = attention_settings(problem, training=True, backward=False)
        ring = [problem.dtype, problem.dtype, torch.int64]
        pointers = [
            problem.dtype,  # packed
            *ring,  # the old one
            torch.bool,  # slot_mask
            *ring,  # the new one
            *[problem.dtype] * 2,  # space, time
            torch.float32,  # saved
        ]
        strides = [self._packed_strides, self._ring_strides, self._out_strides]
        scalars = [problem.batch, old_length, self._length, problem.head_dim**-0.5]
        programs = problem.batch * problem.heads * settings.row_blocks
        return Launch(step_forward_kernel, programs, pointers, list(map(tuple, strides)), scalars, settings)

    def _backward_launch(self, later_stride: int | None) -> Launch:
        """`later_stride` is the sample stride of the gradient that later steps gave the new ring, if they gave one."""
        problem = self._problem
        settings = attention_settings(problem, training=True, backward=True)
        pointers = [
            *[problem.dtype] * 3,  # packed, keys, values
            torch.int64,  # counts
            torch.bool,  # slot_mask
            torch.float32,  # saved
            *[problem.dtype] * 7,  # the gradients
        ]
        later_strides = self._ring_strides._replace(sample=later_stride or 0)
        later_length = 0 if later_stride is None else self._length
        strides = [self._packed_strides, self._ring_strides, self._out_strides, later_strides]
        scalars = [problem.batch, later_length, self._length, problem.head_dim**-0.5]
        programs = problem.batch * problem.heads * (settings.space_parts + settings.time_parts)
        return Launch(step_backward_kernel, programs, pointers, list(map(tuple, strides)), scalars, settings)

    def forward(self, packed: Tensor, old: Ring, slot_mask: Tensor | None, new: Ring, attended: Attended) -> Tensor:
        saved = self._new_saved()
        self.forward_launch((packed, *old, slot_mask, *new, *attended, saved))
        return saved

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
        launch = self.backward_launch(None if grad_new.keys is None else grad_new.keys.stride(0))
        launch((packed, *new, slot_mask, saved, *grad_attended, *grad_new, grad_packed, *grad_old))


class Norm:
    """`NormKernels`, for two branches if `paired`, and otherwise one."""

    def __init__(self, problem: Problem, rows: int, paired: bool) -> None:
        forward = norm_settings(problem, paired, backward=False)
        backward = norm_settings(problem, paired, backward=True)
        self.parts = min(cdiv(rows, backward.rows), _MAX_NORM_PARTS)
        scalars = [rows, problem.eps]

        x_dtype = problem.slot_dtype if paired else problem.out_dtype
        y_dtype = problem.dtype
        weight_dtype = problem.weight_dtype
        inputs = {"x": x_dtype, "y": y_dtype, "y2": y_dtype, "grad_output": problem.out_dtype}
        weights = dict.fromkeys(["linear_bias", "weight", "bias", "linear_bias2", "weight2", "bias2"], weight_dtype)
        grads = {"grad_x": x_dtype, "grad_y": y_dtype, "grad_y2": y_dtype, "partial_sums": torch.float32}
        dtypes = inputs | weights | grads | {"out": problem.out_dtype}

        pointers = [dtypes[name] for name in norm_forward_kernel.arg_names if name in dtypes]
        self.forward = Launch(norm_forward_kernel, cdiv(rows, forward.rows), pointers, [], scalars, forward)
        pointers = [dtypes[name] for name in norm_backward_kernel.arg_names if name in dtypes]
        self.backward = Launch(norm_backward_kernel, self.parts, pointers, [], scalars, backward)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`x @ weight.T + bias`. The ReLU goes only with a bias."""
    if bias is None:
        return torch.mm(x, weight.t())
    if relu:
        return compat.addmm_relu(bias, x, weight.t())
    return torch.addmm(bias, x, weight.t())


def input_grad(grad_output: Tensor, weight: Tensor, accumulate_into: Tensor | None = None) -> Tensor:
    """`grad_output @ weight`, added in place to `accumulate_into` if there is one."""
    if accumulate_into is None:
        return torch.mm(grad_output, weight)
    if accumulate_into.dtype == weight.dtype:
        return accumulate_into.addmm_(grad_output, weight)
    return accumulate_into.add_(torch.mm(grad_output, weight))


def weight_grad(grad_output: Tensor, x: Tensor) -> Tensor:
    """`grad_output.T @ x`, in float32."""
    if x.dtype == torch.float32:
        return torch.mm(grad_output.t(), x)
    return torch.mm(grad_output.t(), x, out_dtype=torch.float32)
