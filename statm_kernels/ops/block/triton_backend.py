"""Binds the block's Triton kernels to one problem. Matrix products in training are cuBLAS's."""

from dataclasses import dataclass, fields, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from statm_kernels.ops.block.problem import Problem, Weights
from statm_kernels.ops.block.triton_inference import rollout_kernel
from statm_kernels.ops.block.triton_training import (
    norm_backward_kernel,
    norm_forward_kernel,
    step_backward_kernel,
    step_forward_kernel,
)
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.op import kept_by_triton
from statm_kernels.ops.time_space.triton_settings import Settings, settings_for
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch, padded


class RolloutTiling(NamedTuple):
    inner: int  # columns of a weight per matrix product
    stages: int
    warps: int
    depth: int  # frames that a thread has in flight


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Settings):
    dim: int
    dim_columns: int
    qkv: int
    hidden: int
    pre_norm: bool
    single_residual: bool
    inner: int
    stages: int
    registers: int = 255  # left to itself, the assembler sometimes spills to get down to 128


@dataclass(frozen=True)
class NormSettings:
    width: int
    columns: int
    rows: int
    paired: bool
    warps: int = 4


def choose_rollout_tiling(problem: Problem) -> RolloutTiling:
    return RolloutTiling(128 // problem.weight_dtype.itemsize, 4, 8, 6)


def _attention_settings(problem: Problem, training: bool, backward: bool) -> Settings:
    frame = torch.empty(problem.frame, dtype=problem.dtype, device="meta")
    inputs = Inputs._make([*[frame] * 6, None, None, frame, frame if problem.masked else None, None])
    return settings_for(inputs, Options(separate=True), training, backward)


class Rollout:
    """Observes `frames` frames, and predicts `steps`."""

    def __init__(self, problem: Problem, clip_strides: tuple[int, ...], frames: int, steps: int, length: int) -> None:
        p, tiling = problem, choose_rollout_tiling(problem)
        attention = _attention_settings(p, training=False, backward=False)
        rows = 32 * tiling.warps * 16 // (attention.columns * p.dtype.itemsize)
        depth = tiling.depth
        attention = replace(attention, rows=rows, splits=1, depth=depth, last_depth=2, warps=tiling.warps)
        attention = replace(attention, space_depth=cdiv(p.slots, cdiv(p.slots, depth)))
        settings = RolloutSettings(
            **{field.name: getattr(attention, field.name) for field in fields(attention)},
            dim=p.dim,
            dim_columns=padded(p.dim),
            qkv=p.heads * p.width,
            hidden=p.hidden,
            pre_norm=p.pre_norm,
            single_residual=p.single_residual,
            inner=tiling.inner,
            stages=tiling.stages,
        )
        pointers = [*[p.dtype] * 3, p.slot_dtype, p.out_dtype, torch.int64, torch.bool]
        pointers += [p.weight_dtype] * len(Weights._fields)
        scalars = [frames, steps, length, p.width**-0.5, p.eps]
        self.launch = Launch(rollout_kernel, p.batch, pointers, [clip_strides], scalars, settings)
        self._scratch = Buffer((p.batch, p.slots, 6 * settings.qkv + 3 * p.dim + p.hidden), p.dtype).allocator(p.device)

    def __call__(self, clip: Tensor, ring: Tensors, slot_mask: Tensor | None, weights: Tensors, out: Tensor) -> None:
        keys, values, counts = ring
        self.launch((keys, values, self._scratch(), clip, out, counts, slot_mask, *weights))


class Step:
    """Attention from packed projections, with the new frame added to a copy of the ring."""

    def __init__(self, problem: Problem, old_length: int, length: int) -> None:
        p, size = problem, problem.heads * problem.width
        self._problem, self._length = p, length
        self._strides = [
            (p.slots * 6 * size, 0, 6 * size, p.width),
            (length * p.slots * size, p.slots * size, size, p.width),
            (p.slots * size, 0, size, p.width),
        ]
        settings = _attention_settings(p, training=True, backward=False)
        ring = [p.dtype, p.dtype, torch.int64]
        pointers = [p.dtype, *ring, torch.bool, *ring, p.dtype, p.dtype, torch.float32]
        programs, scalars = p.batch * p.heads * settings.row_blocks, [p.batch, old_length, length, p.width**-0.5]
        self.forward_launch = Launch(step_forward_kernel, programs, pointers, self._strides, scalars, settings)
        self._kept = kept_by_triton(*p.frame).allocator(p.device)
        self.backward_launch = cache(self._backward_launch)

    def _backward_launch(self, later_stride: int | None) -> Launch:
        p, length = self._problem, self._length
        settings = _attention_settings(p, training=True, backward=True)
        pointers = [*[p.dtype] * 3, torch.int64, torch.bool, torch.float32, *[p.dtype] * 7]
        strides = [*self._strides, (later_stride or 0, *self._strides[1][1:])]
        scalars = [p.batch, 0 if later_stride is None else length, length, p.width**-0.5]
        programs = p.batch * p.heads * (settings.space_parts + settings.time_parts)
        return Launch(step_backward_kernel, programs, pointers, strides, scalars, settings)

    def forward(
        self, packed: Tensor, old: Tensors, slot_mask: Tensor | None, new: Tensors, attended: Tensors
    ) -> Tensor:
        kept = self._kept()
        self.forward_launch((packed, *old, slot_mask, *new, *attended, kept))
        return kept

    def backward(
        self,
        packed: Tensor,
        ring: Tensors,
        slot_mask: Tensor | None,
        kept: Tensor | None,
        given: Tensors,
        found: Tensors,
    ) -> None:
        """`given` are the gradients of space, time, keys and values; `found` those of `packed` and of the old ring."""
        later = given[2]
        self.backward_launch(None if later is None else later.stride(0))(
            (packed, *ring, slot_mask, kept, *given, *found)
        )


class Norm:
    """LN(x + y + bias), summed over one or two branches."""

    def __init__(self, problem: Problem, rows: int, paired: bool) -> None:
        p, columns = problem, padded(problem.dim)
        settings = NormSettings(p.dim, columns, max(1, 1024 // columns), paired)
        x, tiles = p.slot_dtype if paired else p.out_dtype, cdiv(rows, settings.rows)
        branch = [p.dtype, *[p.weight_dtype] * 3]
        self.forward = Launch(norm_forward_kernel, tiles, [x, *branch * 2, p.out_dtype], [], [rows, p.eps], settings)
        self.parts = min(tiles, 1024)
        pointers = [x, *branch[:3] * 2, p.out_dtype, x, p.dtype, p.dtype, torch.float32]
        self.backward = Launch(norm_backward_kernel, self.parts, pointers, [], [rows, p.eps], settings)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    if bias is None:
        return torch.mm(x, weight.t())
    return (torch._addmm_activation if relu else torch.addmm)(bias, x, weight.t())


def input_grad(d_out: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    if onto is None:
        return torch.mm(d_out, weight)
    return onto.addmm_(d_out, weight) if onto.dtype == weight.dtype else onto.add_(torch.mm(d_out, weight))


def weight_grad(d_out: Tensor, x: Tensor) -> Tensor:
    return torch.mm(d_out.t(), x) if x.dtype == torch.float32 else torch.mm(d_out.t(), x, out_dtype=torch.float32)
