"""Binds the Triton kernels to inputs of one layout. Row and group counts are arguments, so they never compile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.ops.ragged.triton_kernels import forward_kernel, key_grad_kernel, query_grad_kernel
from statm_kernels.runtime.dropout import threshold_and_gain
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


@dataclass(frozen=True)
class Settings:
    heads: int
    width: int
    dropping: bool
    training: bool
    operand: Any
    precision: str
    tile: int  # rows of a program, and of each step over the other side
    inner: int  # columns in one matrix product of queries and keys
    chunk: int  # columns that a program writes
    chunks: int
    warps: int = 4


def settings_for(heads: int, width: int, dtype: torch.dtype, dropping: bool, training: bool) -> Settings:
    chunk, inner = min(padded(width), 128), min(padded(width), 16 if dtype == torch.float32 else 64)
    return Settings(
        heads, width, dropping, training, OPERAND_TYPES[dtype], FULL_PRECISION, 16, inner, chunk, cdiv(width, chunk)
    )


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        (queries, heads, width), keys, dtype = inputs.q.shape, len(inputs.k), inputs.q.dtype
        settings = settings_for(heads, width, dtype, options.dropout_p > 0, training)
        # An axis of one entry may have any stride, which must not choose another binary.
        strides = [tuple(x.stride(axis) * (x.shape[axis] > 1) for axis in (0, 1)) for x in inputs[:3]]
        given = [dtype, dtype, dtype, inputs.q_offsets.dtype, inputs.k_offsets.dtype, torch.int64]
        scalars = [queries, keys, len(inputs.q_offsets) - 1, options.scale_for(width)]
        scalars += threshold_and_gain(options.dropout_p)

        def launch(kernel: Any, rows: int, pointers: list[torch.dtype], settings: Settings) -> Launch:
            programs = cdiv(rows, settings.tile) * heads * settings.chunks
            return Launch(kernel, programs, given + pointers, strides, scalars, settings)

        self.forward_launch = launch(forward_kernel, queries, [dtype, torch.float32], settings)
        settings, pointers = replace(settings, training=True), [dtype, torch.float32, torch.float32, dtype]
        self.query_grad_launch = launch(query_grad_kernel, queries, pointers, settings)
        self.key_grad_launch = launch(key_grad_kernel, keys, [*pointers, dtype], settings)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        self.forward_launch((*inputs, outputs[0], kept[0] if kept else None))

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        shared = (*inputs, output_grads[0], kept[0], torch.empty_like(kept[0]))
        self.query_grad_launch((*shared, input_grads[0]))
        self.key_grad_launch((*shared, *input_grads[1:3]))
