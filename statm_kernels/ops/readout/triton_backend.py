"""The Triton kernels, bound to inputs of one layout. A program takes a span of one image's positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from statm_kernels.ops.readout.op import MAX_OUTPUTS, SPAN, Inputs, Options, finish_grads
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import dot, load_vector
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


@dataclass(frozen=True)
class Settings:
    width: int
    columns: int
    outputs: int
    tile: int
    operand: Any
    precision: str = FULL_PRECISION
    all_outputs: int = MAX_OUTPUTS
    span: int = SPAN
    warps: int = 4


@triton.jit
def _locate(weight: tl.tensor, weight_stride: tl.tensor, spans: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The program's image and first position, the columns and outputs, and the weight."""
    column, output = tl.arange(0, s.columns)[None, :], tl.arange(0, s.all_outputs)[:, None]
    weights = tl.load(weight + output * weight_stride + column, (output < s.outputs) & (column < s.width), other=0.0)
    return (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * s.span, column, output, weights


@triton.jit
def _activations(rows: tl.tensor, exists: tl.tensor, shift: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    shifted = tl.load(rows + column, exists & (column < s.width), other=0.0) + load_vector(shift, column, s.width)
    return tl.where(shifted < 0, 0.0, shifted)


@triton.jit
def forward_kernel(
    x: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    positions: tl.tensor,
    spans: tl.tensor,
    s: tl.constexpr,
) -> None:
    image, first, column, output, weights = _locate(weight, strides[2], spans, s)
    planes = tl.trans((image * s.outputs + output) * positions)
    biases, wanted = tl.trans(load_vector(bias, output, s.outputs)), tl.trans(output) < s.outputs
    for start in range(first, tl.minimum(first + s.span, positions), s.tile):
        position = start + tl.arange(0, s.tile)[:, None]
        hidden = _activations(x + image * strides[0] + position * strides[1], position < positions, shift, column, s)
        tl.store(out + planes + position, dot(hidden, tl.trans(weights), s) + biases, wanted & (position < positions))


@triton.jit
def backward_kernel(
    x: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    partial_sums: tl.tensor,
    strides: tl.tuple,
    positions: tl.tensor,
    spans: tl.tensor,
    s: tl.constexpr,
) -> None:
    image, first, column, output, weights = _locate(weight, strides[2], spans, s)
    planes, wanted = tl.trans((image * s.outputs + output) * positions), tl.trans(output) < s.outputs
    d_weights, d_shift = tl.zeros((s.all_outputs, s.columns), tl.float32), tl.zeros((s.tile, s.columns), tl.float32)
    for start in range(first, tl.minimum(first + s.span, positions), s.tile):
        position = start + tl.arange(0, s.tile)[:, None]
        hidden = _activations(x + image * strides[0] + position * strides[1], position < positions, shift, column, s)
        grads = tl.load(d_out + planes + position, wanted & (position < positions), other=0.0)
        d_weights += dot(tl.trans(grads), hidden, s)
        passed = tl.where(hidden <= 0, 0.0, dot(grads, weights, s))
        tl.store(
            d_x + (image * positions + position) * s.width + column, passed, (position < positions) & (column < s.width)
        )
        d_shift += passed
    sums = partial_sums + tl.program_id(0).to(tl.int64) * ((s.outputs + 1) * s.width) + column
    tl.store(sums + output * s.width, d_weights, (output < s.outputs) & (column < s.width))
    tl.store(sums + s.outputs * s.width, tl.sum(d_shift, 0, keep_dims=True), column < s.width)


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        (images, positions, width), dtype, outputs = inputs.x.shape, inputs.x.dtype, len(inputs.weight)
        tile = min(64, max(16, 8192 // dtype.itemsize // padded(width)))
        settings = Settings(width, padded(width), outputs, tile, OPERAND_TYPES[dtype])
        strides = tuple(
            x.stride(axis) * (x.shape[axis] > 1) for x, axis in ((inputs.x, 0), (inputs.x, 1), (inputs.weight, 0))
        )
        self.forward_launch, self.backward_launch = (
            Launch(kernel, images * inputs.spans, [dtype] * 5 + more, [strides], [positions, inputs.spans], settings)
            for kernel, more in ((forward_kernel, []), (backward_kernel, [torch.float32]))
        )
        self._partial_sums = inputs.partial_sums.allocator(inputs.x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        self.forward_launch((*inputs, outputs[0]))

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        sums = self._partial_sums()
        self.backward_launch((*inputs[:3], output_grads[0], input_grads[0], sums))
        finish_grads(sums, output_grads[0], input_grads)
