"""The group norm's Triton kernels, on contiguous images [B, H, W, C].

A program takes a span of one image's pixels, in a block of channels that holds whole groups. Each pass is two launches:
the first leaves two sums for each span and channel, and every program of the second adds those up for itself. So there
are no atomics, and results repeat bit for bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from statm_kernels.ops.group_norm.fused import MAX_GROUP_SIZE, OP, Inputs, Options
from statm_kernels.runtime import compat, tuning
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`."""

    rows: int  # pixels per step of a program
    max_spans: int  # of an image
    warps: int
    relu: bool = False
    has_residual: bool = False
    width: int = MAX_GROUP_SIZE  # channels per program


class _Part(NamedTuple):
    """What one program works on."""

    image: tl.tensor
    span: tl.tensor  # its number in the image
    spans: tl.tensor
    first: tl.tensor  # pixel
    end: tl.tensor
    column: tl.tensor  # [1, width]: the channels
    has_column: tl.tensor
    channels: tl.tensor
    pixels: tl.tensor


class _Norm(NamedTuple):
    """Each field is [1, width], in float32."""

    mean: tl.tensor
    rstd: tl.tensor  # one over the standard deviation
    weight: tl.tensor
    bias: tl.tensor


@triton.jit
def _locate(strides: tl.tuple, pixels: tl.tensor, span_size: tl.tensor, s: tl.constexpr) -> _Part:
    (channels,) = strides
    blocks = tl.cdiv(channels.to(tl.int32), s.width)
    spans = tl.cdiv(pixels, span_size)
    program = tl.program_id(0)
    column = program % blocks * s.width + tl.arange(0, s.width)[None, :]
    span = program // blocks % spans
    image = (program // blocks // spans).to(tl.int64)
    first = span * span_size
    end = tl.minimum(first + span_size, pixels)
    return _Part(image, span, spans, first, end, column, column < channels, channels, pixels)


@triton.jit
def _tile(part: _Part, start: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """The offsets of the pixels from `start` on, [rows, width], and which of them exist."""
    row = tl.arange(0, s.rows)[:, None]
    offsets = (part.image * part.pixels + start) * part.channels + (row * part.channels + part.column)
    return offsets, (row < part.end - start) & part.has_column


@triton.jit
def _load(pointers: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return tl.load(pointers, exist, other=0.0).to(tl.float32)


@triton.jit
def _store_pair(pairs: tl.tensor, index: tl.tensor, part: _Part, first: tl.tensor, second: tl.tensor) -> None:
    """Write `pairs[index]`, of [any, 2, C]."""
    pointers = pairs + 2 * index * part.channels + part.column
    tl.store(pointers, first, part.has_column)
    tl.store(pointers + part.channels, second, part.has_column)


@triton.jit
def _load_pair(pairs: tl.tensor, index: tl.tensor, part: _Part, exist: tl.tensor) -> tl.tuple:
    pointers = pairs + 2 * index * part.channels + part.column
    return _load(pointers, exist), _load(pointers + part.channels, exist)


@triton.jit
def _load_spans(by_span: tl.tensor, part: _Part, s: tl.constexpr) -> tl.tuple:
    """Both sums of all the image's spans, each [max_spans, width]."""
    span = tl.arange(0, s.max_spans)[:, None]
    return _load_pair(by_span, part.image * part.spans + span, part, (span < part.spans) & part.has_column)


@triton.jit
def _group_mean(sums: tl.tensor, part: _Part, group_size: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """From sums of spans, [max_spans, width], to the mean over each channel's group and all pixels, [1, width]."""
    channel = tl.arange(0, s.width)
    same_group = (channel[:, None] ^ channel[None, :]) < group_size  # which is a power of two
    total = tl.sum(tl.where(same_group, tl.sum(sums, 0)[:, None], 0.0), 0, keep_dims=True)
    return total / (part.pixels.to(tl.float32) * group_size)


@triton.jit
def _norm(mean: tl.tensor, rstd: tl.tensor, weight: tl.tensor, bias: tl.tensor, part: _Part) -> _Norm:
    return _Norm(mean, rstd, _load(weight + part.column, part.has_column), _load(bias + part.column, part.has_column))


@triton.jit
def _normalise(
    x: tl.tensor, residual: tl.tensor, offsets: tl.tensor, exist: tl.tensor, norm: _Norm, s: tl.constexpr
) -> tl.tuple:
    """A tile's standardised `x_hat`, and its output before the ReLU."""
    x_hat = (_load(x + offsets, exist) - norm.mean) * norm.rstd
    y = tl.fma(x_hat, norm.weight, norm.bias)  # spelled out, so that both passes round alike at the ReLU's kink
    if s.has_residual:
        y += _load(residual + offsets, exist)
    return x_hat, y


@triton.jit
def _grad_before_relu(grad_output: tl.tensor, y: tl.tensor, s: tl.constexpr) -> tl.tensor:
    if s.relu:
        grad_output = tl.where(y <= 0, 0.0, grad_output)
    return grad_output


@triton.jit
def moments_kernel(
    x: tl.tensor, by_span: tl.tensor, strides: tl.tuple, pixels: tl.tensor, span_size: tl.tensor, s: tl.constexpr
) -> None:
    """Write `by_span`, [B, spans, 2, C]: the mean, and the sum of squared deviations from it."""
    part = _locate(strides, pixels, span_size, s)
    # Squares about the first tile's mean keep their digits, however flat the image.
    offsets, exist = _tile(part, part.first, s)
    head = _load(x + offsets, exist)
    pivot = tl.sum(head, 0, keep_dims=True) / tl.minimum(part.end - part.first, s.rows)
    sums = tl.where(exist, head - pivot, 0.0)
    squares = sums * sums
    for start in range(part.first + s.rows, part.end, s.rows):
        offsets, exist = _tile(part, start, s)
        deviation = tl.where(exist, _load(x + offsets, exist) - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation
    total = tl.sum(sums, 0, keep_dims=True)
    shift = total / (part.end - part.first)
    spread = tl.sum(squares, 0, keep_dims=True) - total * shift
    _store_pair(by_span, part.image * part.spans + part.span, part, pivot + shift, spread)


@triton.jit
def forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    by_span: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    strides: tl.tuple,
    pixels: tl.tensor,
    span_size: tl.tensor,
    group_size: tl.tensor,
    eps: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `out`, and `statistics`, [B, 2, C]: the mean and `rstd` of each channel's group."""
    part = _locate(strides, pixels, span_size, s)
    means, spreads = _load_spans(by_span, part, s)
    counts = tl.minimum(tl.maximum(pixels - tl.arange(0, s.max_spans)[:, None] * span_size, 0), span_size)
    mean = _group_mean(counts * means, part, group_size, s)
    variance = _group_mean(spreads + counts * (means - mean) * (means - mean), part, group_size, s)
    norm = _norm(mean, tl.rsqrt(variance + eps), weight, bias, part)
    if part.span == 0:
        _store_pair(statistics, part.image, part, norm.mean, norm.rstd)
    for start in range(part.first, part.end, s.rows):
        offsets, exist = _tile(part, start, s)
        _, y = _normalise(x, residual, offsets, exist, norm, s)
        if s.relu:
            y = tl.where(y < 0, 0.0, y)
        tl.store(out + offsets, y, exist)


@triton.jit
def grad_sums_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    statistics: tl.tensor,
    grad_output: tl.tensor,
    by_span: tl.tensor,
    grad_residual: tl.tensor,
    strides: tl.tuple,
    pixels: tl.tensor,
    span_size: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `grad_residual`, and `by_span`, [B, spans, 2, C]: shares of the gradients of the weight and the bias."""
    part = _locate(strides, pixels, span_size, s)
    mean, rstd = _load_pair(statistics, part.image, part, part.has_column)
    norm = _norm(mean, rstd, weight, bias, part)
    grad_weight = tl.zeros((s.rows, s.width), tl.float32)
    grad_bias = tl.zeros((s.rows, s.width), tl.float32)
    for start in range(part.first, part.end, s.rows):
        offsets, exist = _tile(part, start, s)
        x_hat, y = _normalise(x, residual, offsets, exist, norm, s)
        grad = _grad_before_relu(_load(grad_output + offsets, exist), y, s)
        grad_weight += grad * x_hat
        grad_bias += grad
        if s.has_residual:
            tl.store(grad_residual + offsets, grad, exist)
    index = part.image * part.spans + part.span
    _store_pair(by_span, index, part, tl.sum(grad_weight, 0, keep_dims=True), tl.sum(grad_bias, 0, keep_dims=True))


@triton.jit
def backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    grad_output: tl.tensor,
    by_span: tl.tensor,
    grad_x: tl.tensor,
    strides: tl.tuple,
    pixels: tl.tensor,
    span_size: tl.tensor,
    group_size: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `grad_x`. It takes no residual: with one, `grad_output` is that one's gradient, which is past the ReLU."""
    part = _locate(strides, pixels, span_size, s)
    mean, rstd = _load_pair(statistics, part.image, part, part.has_column)
    norm = _norm(mean, rstd, weight, bias, part)
    grad_weights, grad_biases = _load_spans(by_span, part, s)
    along_x_hat = _group_mean(grad_weights * norm.weight, part, group_size, s)
    along_ones = _group_mean(grad_biases * norm.weight, part, group_size, s)
    for start in range(part.first, part.end, s.rows):
        offsets, exist = _tile(part, start, s)
        x_hat, y = _normalise(x, x, offsets, exist, norm, s)
        grad = _grad_before_relu(_load(grad_output + offsets, exist), y, s)
        tl.store(grad_x + offsets, (grad * norm.weight - along_ones - x_hat * along_x_hat) * norm.rstd, exist)


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        x, weight, bias, residual = inputs
        images, height, width, channels = x.shape
        pixels = height * width
        tiling = dict(tuning.lookup("group_norm", dtype=x.dtype))
        min_span = tiling.pop("min_span")
        plain = Settings(**tiling)
        joined = replace(plain, relu=options.relu, has_residual=residual is not None)
        span_size = max(min_span, math.ceil(pixels / plain.max_spans))
        spans = math.ceil(pixels / span_size)
        programs = images * spans * math.ceil(channels / plain.width)
        group_size = channels // options.groups

        def launch(
            kernel: triton.JITFunction, pointers: list[torch.dtype], settings: Settings, *scalars: float
        ) -> Launch:
            return Launch(kernel, programs, pointers, [(channels,)], [pixels, span_size, *scalars], settings)

        image, sums = x.dtype, torch.float32
        normed = [image, weight.dtype, bias.dtype]
        self.moments_launch = launch(moments_kernel, [image, sums], plain)
        self.forward_launch = launch(
            forward_kernel, [*normed, image, sums, image, sums], joined, group_size, float(options.eps)
        )
        self.grad_sums_launch = launch(grad_sums_kernel, [*normed, image, sums, image, sums, image], joined)
        self.backward_launch = launch(
            backward_kernel, [*normed, sums, image, sums, image], joined if residual is None else plain, group_size
        )
        self._new_by_span = Buffer((images * spans, 2, channels), sums).allocator(x.device)
        (statistics,) = OP.saved(inputs, options, "triton")
        self._new_statistics = statistics.allocator(x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the output and the statistics."""
        (statistics,) = saved or [self._new_statistics()]
        by_span = self._new_by_span()
        self.moments_launch((inputs[0], by_span))
        self.forward_launch((*inputs, by_span, *outputs, statistics))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        x, weight, bias, residual = inputs
        (statistics,) = saved
        (grad_output,) = grad_outputs
        grads = Inputs._make(grad_inputs)
        by_span = self._new_by_span()
        self.grad_sums_launch((*inputs, statistics, grad_output, by_span, grads.residual))
        upstream = grad_output if residual is None else grads.residual
        self.backward_launch((x, weight, bias, statistics, upstream, by_span, grads.x))
        compat.foreach_copy_([grads.weight, grads.bias], list(by_span.sum(0)))
