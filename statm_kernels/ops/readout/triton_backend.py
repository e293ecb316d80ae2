"""The readout's Triton kernels, bound to inputs of one layout.

    out[image, :, position] = weight @ relu(x[image, position] + input_bias) + bias

A program takes a span of one image's positions. There are only a few outputs, so it uses plain multiply-adds: a matmul
would pad them to 16, and take three passes in float32. Tuples hold a tensor for each output, or each band of channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from statm_kernels.ops.readout.op import SPAN, Inputs, Options, finish_grads
from statm_kernels.runtime import tuning
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import Rows, leading_strides, load_rows, load_vector
from statm_kernels.runtime.triton_launch import Launch, padded

_VECTOR_BYTES = 16  # that a thread loads at once


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`."""

    width: int  # the channels of x
    padded_width: int
    outputs: int
    padded_outputs: int
    tile: int  # positions that are read at once
    band: int  # channels that are read at once; the backward kernel reads whole rows
    stages: int  # tiles whose loads are in flight
    warps: int
    span: int = SPAN  # positions per program


@triton.jit
def _locate(spans: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The program's image, and its first position."""
    return (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * s.span


@triton.jit
def _activations(rows: Rows, shift: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return tl.maximum(load_rows(rows, column, s.width) + shift, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _weight_rows(weight: tl.tensor, stride: tl.tensor, column: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """These columns of the weight: a [1, columns] tensor for each output."""
    rows: tl.tuple = ()
    for index in tl.static_range(s.outputs):
        rows += (load_vector(weight + index * stride, column, s.width),)
    return rows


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
    image, first = _locate(spans, s)
    columns: tl.tuple = ()
    for band in tl.static_range(0, s.width, s.band):
        columns += (band + tl.arange(0, s.band)[None, :],)
    shifts = [load_vector(input_bias, column, s.width) for column in columns]
    weights = [_weight_rows(weight, weight_stride, column, s) for column in columns]
    output = tl.arange(0, s.padded_outputs)[None, :]
    biases = load_vector(bias, output, s.outputs)
    for start in tl.range(first, tl.minimum(first + s.span, positions), s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        x_rows = Rows(x + image * image_stride + position * position_stride, position < positions)
        hidden: tl.tuple = ()
        for band in tl.static_range(len(columns)):
            hidden += (_activations(x_rows, shifts[band], columns[band], s),)
        results = tl.zeros((s.tile, s.padded_outputs), tl.float32)
        for index in tl.static_range(s.outputs):
            # Each thread first adds up its share of all bands, which leaves few threads to sum across.
            terms = hidden[0] * weights[0][index]
            for band in tl.static_range(1, len(columns)):
                terms += hidden[band] * weights[band][index]
            results = tl.where(output == index, tl.sum(terms, 1, keep_dims=True), results)
        cells = out + (image * s.outputs + output) * positions + position
        tl.store(cells, results + biases, x_rows.exist & (output < s.outputs))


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
    shift = load_vector(input_bias, column, s.width)
    weights = _weight_rows(weight, weight_stride, column, s)
    image, first = _locate(spans, s)
    # These are summed over a tile's positions only at the end, as that crosses threads.
    grad_input_bias = tl.zeros((s.tile, s.padded_width), tl.float32)
    grad_weights: tl.tuple = [grad_input_bias for _ in weights]
    for start in tl.range(first, tl.minimum(first + s.span, positions), s.tile, num_stages=s.stages):
        position = start + tl.arange(0, s.tile)[:, None]
        exists = position < positions
        hidden = _activations(Rows(x + image * image_stride + position * position_stride, exists), shift, column, s)
        grad_hidden = tl.zeros((s.tile, s.padded_width), tl.float32)
        updated: tl.tuple = ()
        for index in tl.static_range(s.outputs):
            grad = tl.load(grad_output + (image * s.outputs + index) * positions + position, exists, other=0.0)
            grad_hidden += grad * weights[index]
            updated += (grad_weights[index] + grad * hidden,)
        grad_weights = updated
        grad_input = tl.where(hidden <= 0, 0.0, grad_hidden)
        tl.store(grad_x + (image * positions + position) * s.width + column, grad_input, exists & (column < s.width))
        grad_input_bias += grad_input
    sums = partial_sums + tl.program_id(0).to(tl.int64) * ((s.outputs + 1) * s.width) + column
    for index in tl.static_range(s.outputs):
        tl.store(sums + index * s.width, tl.sum(grad_weights[index], 0, keep_dims=True), column < s.width)
    tl.store(sums + s.outputs * s.width, tl.sum(grad_input_bias, 0, keep_dims=True), column < s.width)


def _settings(name: str, inputs: Inputs) -> Settings:
    outputs, width = inputs.weight.shape
    padded_width = padded(width)
    choice = tuning.lookup(name, outputs=outputs)
    bands = max(1, choice.get("thread_channels", 0) * inputs.x.element_size() // _VECTOR_BYTES)
    return Settings(
        width=width,
        padded_width=padded_width,
        outputs=outputs,
        padded_outputs=triton.next_power_of_2(outputs),
        tile=choice["values"] // padded_width,
        band=padded_width // bands,
        stages=choice["stages"],
        warps=choice["warps"],
    )


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        images, positions, _ = inputs.x.shape
        dtype = inputs.x.dtype
        forward = _settings("readout_forward", inputs)
        backward = _settings("readout_backward", inputs)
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
