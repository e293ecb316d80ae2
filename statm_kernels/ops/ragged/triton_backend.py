"""Binds ragged attention's Triton kernels to inputs of one layout. Counts of rows and groups never cause a compile."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction, cdiv

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.ops.ragged.triton_kernels import forward_kernel, key_grad_kernel, query_grad_kernel
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import leading_strides
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`."""

    heads: int
    head_dim: int
    has_dropout: bool
    training: bool
    operand: tl.dtype
    inner: int  # columns in one matmul of queries and keys
    chunk: int  # columns that a program writes
    chunks: int
    tile: int = 16  # rows of a program, and of each step over the other side
    warps: int = 4
    precision: str = FULL_PRECISION

    @property
    def width(self) -> int:
        """The length of a row in memory, from which the launcher works out alignment."""
        return self.head_dim


def settings_for(heads: int, head_dim: int, dtype: torch.dtype, has_dropout: bool, training: bool) -> Settings:
    """The settings of the kernels for one call."""
    chunk = min(padded(head_dim), 128)
    return Settings(
        heads=heads,
        head_dim=head_dim,
        has_dropout=has_dropout,
        training=training,
        operand=OPERAND_TYPES[dtype],
        inner=min(padded(head_dim), 16 if dtype == torch.float32 else 64),
        chunk=chunk,
        chunks=cdiv(head_dim, chunk),
    )


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        queries, heads, head_dim = inputs.q.shape
        keys = len(inputs.k)
        groups = len(inputs.q_offsets) - 1
        dtype = inputs.q.dtype
        input_pointers = [dtype, dtype, dtype, inputs.q_offsets.dtype, inputs.k_offsets.dtype, torch.int64]
        strides = [leading_strides(x, 2) for x in (inputs.q, inputs.k, inputs.v)]
        scalars = [queries, keys, groups, options.scale_for(head_dim), *dropout_threshold_and_scale(options.dropout_p)]

        def launch(kernel: JITFunction, rows: int, more_pointers: list[torch.dtype], settings: Settings) -> Launch:
            programs = cdiv(rows, settings.tile) * heads * settings.chunks
            return Launch(kernel, programs, input_pointers + more_pointers, strides, scalars, settings)

        settings = settings_for(heads, head_dim, dtype, options.dropout_p > 0, training)
        self.forward_launch = launch(forward_kernel, queries, [dtype, torch.float32], settings)
        settings = replace(settings, training=True)
        common = [dtype, torch.float32, torch.float32]  # grad_output, logsumexps, deltas
        self.query_grad_launch = launch(query_grad_kernel, queries, [*common, dtype], settings)
        self.key_grad_launch = launch(key_grad_kernel, keys, [*common, dtype, dtype], settings)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the output, and in training the log-sum-exps."""
        self.forward_launch((*inputs, outputs[0], saved[0] if saved else None))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        (grad_output,) = grad_outputs
        (logsumexps,) = saved
        grads = Inputs._make(grad_inputs)
        deltas = torch.empty_like(logsumexps)
        self.query_grad_launch((*inputs, grad_output, logsumexps, deltas, grads.q))
        self.key_grad_launch((*inputs, grad_output, logsumexps, deltas, grads.k, grads.v))
