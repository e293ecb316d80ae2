"""Convolutions with "SAME" padding, on images [B, C, H, W] that are best stored channels-last.

torch runs them, but for float32 layers on a CPU where our Winograd kernel is faster than oneDNN.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from statm_kernels.runtime.cpp_eager import runs_on_cpp
from statm_kernels.runtime.fused_op import bare_apply, beyond_kernels

# The Winograd kernel takes whole vectors of channels.
CHANNEL_STEP = 16


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, relu: bool = False) -> Tensor:
    """`weight` is [outputs, inputs, k, k]. An odd pixel of padding goes to the bottom and right."""
    kernel = weight.shape[2]
    if stride == 1 and kernel in (3, 5) and _suits_winograd(x, weight, bias):
        return _winograd(x, weight, bias, 1, relu)
    rows, columns = (max(kernel - (side % stride or stride), 0) for side in x.shape[2:])
    if rows % 2 or columns % 2:
        x = functional.pad(x, (0, columns % 2, 0, rows % 2))
    out = functional.conv2d(x, weight, bias, stride, (rows // 2, columns // 2))
    return out.relu_() if relu else out


def doubling_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, late: bool = True
) -> Tensor:
    """A transposed 5x5 convolution of stride 2: `weight` slides over the input with zeros between its pixels.

    Input pixel i is centred on output 2i + 1 if `late`, as in Flax; otherwise on 2i, as with torch's usual padding.
    """
    if _suits_winograd(x, weight, bias):
        # Each pixel of a 2x2 block of outputs sees every other tap: four 3x3 kernels.
        padded = functional.pad(weight, (0, 1, 0, 1) if late else (1, 0, 1, 0))
        phases = torch.cat([padded[:, :, row::2, column::2] for row in (1, 0) for column in (1, 0)])
        return _winograd(x, phases, None if bias is None else bias.repeat(4), 2, relu)
    # With a sixth, empty tap, torch's symmetric padding fits, and no row has to be cut off.
    flipped = functional.pad(weight.flip(2, 3).transpose(0, 1), (1, 0, 1, 0) if late else (0, 0, 0, 0))
    out = functional.conv_transpose2d(x, flipped, bias, 2, 2, output_padding=0 if late else 1)
    return out.relu_() if relu else out


def in_float32_if_faster(x: Tensor) -> AbstractContextManager:
    """Turns a CPU's autocast off. Only AMX multiplies bfloat16 fast enough to make up for what Winograd saves."""
    if torch.compiler.is_compiling() or not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return nullcontext()
    with torch._C._DisableAutocast():
        faster = runs_on_cpp(x) and not torch.cpu.get_capabilities().get("amx_bf16")
    return torch.autocast("cpu", enabled=not faster, dtype=torch.get_autocast_dtype("cpu"))


def _suits_winograd(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not runs_on_cpp(x, weight, bias) or x.ndim != 4 or x.shape[1] != weight.shape[1]:
        return False
    # Transforming the weights has to be worth it.
    outputs, inputs = weight.shape[:2]
    return inputs % CHANNEL_STEP == outputs % CHANNEL_STEP == 0 and x.numel() // inputs >= 2 * max(inputs, outputs)


def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None, scale: int, relu: bool) -> Tensor:
    return _apply(_channels_last(x), weight, None if bias is None else bias.contiguous(), scale, relu)


def _channels_last(x: Any) -> Any:
    return None if x is None else x.contiguous(memory_format=torch.channels_last)


def _pixels(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.permute(0, 2, 3, 1)


def _rotated(x: Tensor, axes: int) -> Tensor:
    """A contiguous copy, with the first `axes` axes moved to the end."""
    from statm_kernels import _cpu

    matrix, out = x.contiguous().view(x.shape[:axes].numel(), -1), x.new_empty(*x.shape[axes:], *x.shape[:axes])
    _cpu.transpose_matrix((matrix, out.view(-1, len(matrix))), torch.get_num_threads())
    return out


class _Winograd(torch.autograd.Function):
    """With a scale of 2, the weight's outputs are those of a 2x2 block's pixels, row by row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scale: int, relu: bool) -> Tensor:
        from statm_kernels import _cpu

        shape = len(x), len(weight) // scale**2, scale * x.shape[2], scale * x.shape[3]
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        _cpu.convolve((_pixels(x), _pixels(out), _rotated(weight, 1), bias), relu, False, torch.get_num_threads())
        ctx.scale = scale
        ctx.save_for_backward(x, weight, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        from statm_kernels import _cpu

        (x, weight, rectified), (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
        if beyond_kernels([d_out]) or not runs_on_cpp(d_out):
            d_out = d_out if rectified is None else d_out * (rectified > 0)
            return *_by_torch(x, weight, d_out, ctx.scale, for_bias), None, None
        x, d_out, rectified = map(_channels_last, (x, d_out, rectified))
        threads, d_x, d_weight, d_bias = torch.get_num_threads(), None, None, None
        if for_weight or for_bias:
            d_taps, d_bias = x.new_empty(*weight.shape[1:], len(weight)), x.new_empty(len(weight))
            passed = None if rectified is None else torch.empty_like(d_out)
            tensors = _pixels(x), _pixels(d_out), d_taps, d_bias, _pixels(rectified), _pixels(passed)
            _cpu.convolve_weight_grads(tensors, threads)
            d_out, d_weight = d_out if passed is None else passed, _rotated(d_taps, 3)
        elif rectified is not None:
            d_out = torch.ops.aten.threshold_backward(d_out, rectified, 0)
        if for_x:
            d_x = torch.empty_like(x)
            _cpu.convolve((_pixels(d_out), _pixels(d_x), _rotated(weight, 2), None), False, True, threads)
        return d_x, d_weight, d_bias if for_bias else None, None, None


def _by_torch(x: Tensor, weight: Tensor, d_out: Tensor, scale: int, for_bias: bool) -> tuple:
    """The gradients, in a form that can be differentiated again."""
    d_out = d_out.unflatten(3, (-1, scale)).unflatten(2, (-1, scale)).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    padding = weight.shape[2] // 2
    d_x = functional.conv_transpose2d(d_out, weight, padding=padding)
    d_weight = conv2d_weight(x, weight.shape, d_out, padding=padding)
    return d_x, d_weight, d_out.sum((0, 2, 3)) if for_bias else None


_apply = bare_apply(_Winograd)
