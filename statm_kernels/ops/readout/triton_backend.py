"""The readout's Triton kernels, bound to inputs of one layout.

    out[image, :, position] = weight @ relu(x[image, position] + input_bias) + bias

A program takes a span of one image's positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from statm_kernels.ops.readout.op import MAX_OUTPUTS, SPAN, Inputs, Options, finish_grads
from statm_kernels.runtime import tuning
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import Rows, dot, leading_strides, load_rows, load_vector
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`."""

    width: int  # the channels of x
    padded_width: int
    outputs: int
    tile: int  # positions per matmul
    warps: int
    operand: tl.dtype
    precision: str = FULL_PRECISION
    padded_outputs: int = MAX_OUTPUTS
    span: int = SPAN  # positions per program


@triton.jit
def _locate(spans: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The program's image, and its first position."""
    return (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * s.span


@triton.jit
def _activations(rows: Rows, input_bias: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    biased = load_rows(rows, column, s.width) + load_vector(input_bias, column, s.width)
    return tl.where(biased < 0, 0.0, biased)


@triton.jit
def forward_kernel(
    x: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    positions: tl.tensor,
    spans: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `out`, [images, outputs, positions]."""
    image_stride, position_stride, weight_stride = strides
    column = tl.arange(0, s.padded_width)[None, :]
    output = tl.arange(0, s.padded_outputs)[:, None]
    weights = load_rows(Rows(weight + output * weight_stride, output < s.outputs), column, s.width)
    image, first = _locate(spans, s)
    planes = tl.trans((image * s.outputs + output) * positions)
    biases = tl.trans(load_vector(bias, output, s.outputs))
    is_output = tl.trans(output) < s.outputs
    for start in range(first, tl.minimum(first + s.span, positions), s.tile):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < positions
        x_rows = Rows(x + image * image_stride + position * position_stride, exists)
        hidden = _activations(x_rows, input_bias, column, s)
        tl.store(out + planes + position, dot(hidden, tl.trans(weights), s) + biases, is_output & exists)


@triton.jit
def backward_kernel(
    x: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    grad_output: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    strides: tl.tuple,
    positions: tl.tensor,
    spans: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `grad_x`, and `partial_sums`, [programs, outputs + 1, width]: of the weight, then of `input_bias`."""
    image_stride, position_stride, weight_stride = strides
    column = tl.arange(0, s.padded_width)[None, :]
    output = tl.arange(0, s.padded_outputs)[:, None]
    weights = load_rows(Rows(weight + output * weight_stride, output < s.outputs), column, s.width)
    image, first = _locate(spans, s)
    planes = tl.trans((image * s.outputs + output) * positions)
    is_output = tl.trans(output) < s.outputs
    grad_weight = tl.zeros((s.padded_outputs, s.padded_width), tl.float32)
    grad_input_bias = tl.zeros((s.tile, s.padded_width), tl.float32)
    for start in range(first, tl.minimum(first + s.span, positions), s.tile):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < positions
        x_rows = Rows(x + image * image_stride + position * position_stride, exists)
        hidden = _activations(x_rows, input_bias, column, s)
        grads = tl.load(grad_output + planes + position, is_output & exists, other=0.0)
        grad_weight += dot(tl.trans(grads), hidden, s)
        grad_input = tl.where(hidden <= 0, 0.0, dot(grads, weights, s))
        tl.store(grad_x + (image * positions + position) * s.width + column, grad_input, exists & (column < s.width))
        grad_input_bias += grad_input
    sums = partial_sums + tl.program_id(0).to(tl.int64) * ((s.outputs + 1) * s.width) + column
    tl.store(sums + output * s.width, grad_weight, (output < s.outputs) & (column < s.width))
    tl.store(sums + s.outputs * s.width, tl.sum(grad_input_bias, 0, keep_dims=True), column < s.width)


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        images, positions, width = inputs.x.shape
        dtype = inputs.x.dtype
        settings = partial(
            Settings, width=width, padded_width=padded(width), outputs=len(inputs.weight), operand=OPERAND_TYPES[dtype]
        )
        row_bytes = padded(width) * dtype.itemsize
        forward = settings(**tuning.lookup("readout_forward", row_bytes=row_bytes))
        backward = settings(**tuning.lookup("readout_backward", row_bytes=row_bytes))
        programs = images * inputs.spans
        pointers = [dtype] * 5
        strides = [leading_strides(inputs.x, 2) + leading_strides(inputs.weight, 1)]
        scalars = [positions, inputs.spans]
        self.forward_launch = Launch(forward_kernel, programs, pointers, strides, scalars, forward)
        self.backward_launch = Launch(backward_kernel, programs, [*pointers, torch.float32], strides, scalars, backward)
        self._new_partial_sums = inputs.partial_sums.allocator(inputs.x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the output. Nothing is saved."""
        self.forward_launch((*inputs, *outputs))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        x, input_bias, weight, _ = inputs
        (grad_output,) = grad_outputs
        grad_x = Inputs._make(grad_inputs).x
        partial_sums = self._new_partial_sums()
        self.backward_launch((x, input_bias, weight, grad_output, grad_x, partial_sums))
        finish_grads(partial_sums, grad_output, grad_inputs)
