"""`conv` and `doubling_conv`, on images [B, C, H, W] that are best stored channels-last.

torch runs them, but for float32 layers on a CPU where our Winograd kernel is faster than oneDNN. On a GPU, a
bias and a ReLU that follow are one kernel of ours.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.convolution.bias_relu import bias_relu, fuses_bias_relu
from statm_kernels.ops.convolution.reference import conv_reference, doubling_conv_reference, subpixel_conv_reference
from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.shortcut import Shortcut

# The Winograd kernel takes whole vectors of channels.
CHANNEL_STEP = 16
# Its 3x3 and doubling tiles are 6 pixels wide. On a smaller image than this, too much of them hangs over the edge.
TILED_SIDE = 16


class Inputs(NamedTuple):
    """The tensors of `subpixel_conv_reference`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Options(NamedTuple):
    """The other arguments of `subpixel_conv_reference`."""

    scale: int
    relu: bool


class WinogradOp(Shortcut[Inputs, Options]):
    """A 3x3 or 5x5 sub-pixel convolution, of shapes that `_suits_winograd` has accepted."""

    name = "winograd_conv"
    inputs_type = Inputs
    options_type = Options

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [subpixel_conv_reference(*inputs, *options)]

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        batch, _, height, width = inputs.x.shape
        scale = options.scale
        shape = (batch, len(inputs.weight) // scale**2, scale * height, scale * width)
        return [Buffer(shape, torch.float32, torch.channels_last)]

    def grad_inputs(self, inputs: Inputs) -> list[Buffer | None]:
        grad_x, *others = super().grad_inputs(inputs)
        return [grad_x and grad_x._replace(memory_format=torch.channels_last), *others]

    def saves_outputs(self, options: Options) -> bool:
        return options.relu

    def in_kernel_layout(self, inputs: Inputs) -> Inputs:
        x, weight, bias = inputs
        return Inputs(
            x.contiguous(memory_format=torch.channels_last), weight, bias if bias is None else bias.contiguous()
        )


OP = WinogradOp()


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, relu: bool = False) -> Tensor:
    """A convolution with "SAME" padding, and then a ReLU if asked for.

    `weight` is [outputs, inputs, k, k]. An odd pixel of padding goes to the bottom and right.
    """
    if not (stride == 1 and weight.shape[2] in (3, 5) and _suits_winograd(x, weight)):
        return _finish(lambda bias: conv_reference(x, weight, bias, stride, relu=False), x, bias, relu)
    (out,) = OP((x, weight, bias), Options(scale=1, relu=relu))
    return out


def doubling_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, late: bool = True
) -> Tensor:
    """A transposed 5x5 convolution of stride 2: `weight` slides over the input with zeros between its pixels.

    Input pixel i is centred on output 2i + 1 if `late`, as in Flax; otherwise on 2i, as with torch's usual padding.
    """
    if not x.is_cpu:
        # The reference's empty sixth tap costs 44% more arithmetic. In a mirror, late is early, which needs none.
        if late:
            return mirror(transposed_conv(mirror(x), weight, bias, relu))
        return transposed_conv(x, mirror(weight), bias, relu)
    if not (_suits_winograd(x, weight) and backend.runs_cpu_kernels(x, weight, bias)):
        return doubling_conv_reference(x, weight, bias, relu, late)
    # Each pixel of a 2x2 block of outputs sees every other tap: four 3x3 kernels.
    padded = functional.pad(weight, (0, 1, 0, 1) if late else (1, 0, 1, 0))
    subpixel_weight = torch.cat([padded[:, :, row::2, column::2] for row in (1, 0) for column in (1, 0)])
    subpixel_bias = None if bias is None else bias.repeat(4)
    (out,) = OP((x, subpixel_weight, subpixel_bias), Options(scale=2, relu=relu))
    return out


def transposed_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, stride: int = 2
) -> Tensor:
    """torch's transposed convolution, padded so that it multiplies each side by `stride`, and a ReLU if asked for.

    `weight` is [outputs, inputs, k, k] for an odd k, and is not flipped. So with the default stride and k = 5, this is
    `doubling_conv(x, mirror(weight), bias, relu, late=False)`.
    """
    kernel_size = weight.shape[2]
    if _suits_winograd(x, weight) and backend.runs_cpu_kernels(x, weight, bias):
        if stride == 1 and kernel_size in (3, 5):
            return conv(x, mirror(weight), bias, relu=relu)
        if stride == 2 and kernel_size == 5 and min(x.shape[2:]) >= TILED_SIDE:
            return doubling_conv(x, mirror(weight), bias, relu, late=False)

    def convolve(bias: Tensor | None) -> Tensor:
        return functional.conv_transpose2d(
            x, weight.transpose(0, 1), bias, stride, padding=kernel_size // 2, output_padding=stride - 1
        )

    return _finish(convolve, x, bias, relu)


def mirror(x: Tensor) -> Tensor:
    """Images or kernels, [..., H, W], with both axes reversed."""
    return x.flip(-2, -1)


def in_float32_if_faster(x: Tensor) -> AbstractContextManager:
    """Turns a CPU's autocast off. Only AMX multiplies bfloat16 fast enough to make up for what Winograd saves."""
    if not (backend.prefers_own_matmul(x) and torch.is_autocast_enabled("cpu")):
        return nullcontext()
    with compat.autocast_disabled():
        faster = backend.runs_cpu_kernels(x) and not backend.has_amx()
    return torch.autocast("cpu", enabled=not faster, dtype=torch.get_autocast_dtype("cpu"))


def _finish(convolve: Callable[[Tensor | None], Tensor], x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """`convolve(bias)`, which is torch's convolution of `x`, and then a ReLU if asked for."""
    if not relu:
        return convolve(bias)
    if bias is None or not fuses_bias_relu(x) or not x.is_contiguous(memory_format=torch.channels_last):
        return convolve(bias).relu_()
    return bias_relu(convolve(None).movedim(1, 3), bias).movedim(3, 1)


def _suits_winograd(x: Tensor, weight: Tensor) -> bool:
    if not backend.prefers_own_matmul(x) or x.ndim != 4 or x.shape[1] != weight.shape[1]:
        return False
    outputs, inputs = weight.shape[:2]
    if inputs % CHANNEL_STEP or outputs % CHANNEL_STEP:
        return False
    # There have to be enough pixels to pay for transforming the weights.
    return x.numel() >= 2 * max(inputs, outputs) * inputs
