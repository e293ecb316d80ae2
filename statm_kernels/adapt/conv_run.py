"""Consecutive convolutions of a host, run channels-last on our ops with the host's own parameters.

Nothing is assumed of the input, so this serves a spatial broadcast decoder and an encoder alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from statm_kernels.adapt.deferred import is_plain
from statm_kernels.ops.convolution.bias_relu import fuses_bias_relu
from statm_kernels.ops.convolution.op import CHANNEL_STEP, TILED_SIDE, conv, transposed_conv
from statm_kernels.ops.readout.op import MAX_OUTPUTS, MAX_WIDTH, rectified_readout
from statm_kernels.runtime import backend
from statm_kernels.runtime.op import any_needs_grad
from statm_kernels.runtime.unmodified import is_unmodified

# These compute the same in any memory layout. Dropout does not: it draws its mask in the order of memory.
_ANY_LAYOUT = (nn.BatchNorm2d, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid)
# With fewer channels, Winograd's transforms cost a 3x3 or doubling layer most of what they save.
_WIDE_CHANNELS = 64
# The least work in a call. A CPU saves multiplications, and a GPU passes over the activations.
_MIN_MULTIPLICATIONS_CPU = 1 << 24
_MIN_VALUES_GPU = 1 << 23
# A decoder's output is at least this many times smaller than its largest activation.
NARROWING = 4
# The values of a chunk's largest activation, for each thread: eight slots of 64 channels at 64 x 64.
_CHUNK_VALUES = 8 << 18
# Each chunk transforms the weights again, which fewer images than this do not pay for.
_MIN_CHUNK_SIZE = 6

Sides = int | Sequence[int]


class ConvOptions(NamedTuple):
    """Those of a convolution, under the names that `nn.Conv2d` gives them."""

    stride: Sides
    padding: Sides | str
    dilation: Sides
    groups: int
    transposed: bool = False
    output_padding: Sides = 0


@dataclass
class ConvLayer:
    """A convolution that keeps or doubles each side, and the activation or norm that follows it."""

    weight: Tensor  # [outputs, inputs, k, k]
    bias: Tensor | None
    transposed: bool
    stride: int
    relu: bool = False
    followers: list[nn.Module] = field(default_factory=list)  # called after the ReLU

    def convolve(self, x: Tensor, *, bias: bool = True, relu: bool = True) -> Tensor:
        """The convolution, with its bias and its ReLU unless they are turned off."""
        own_bias = self.bias if bias else None
        if self.transposed:
            return transposed_conv(x, self.weight, own_bias, relu and self.relu, self.stride)
        return conv(x, self.weight, own_bias, relu=relu and self.relu)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.convolve(x)
        for follower in self.followers:
            x = follower(x)
        return x

    def gains_from_winograd(self, side: int) -> bool:
        """Whether our CPU kernel is clearly faster than torch's, on images whose shorter side is `side`."""
        outputs, inputs, kernel_size, _ = self.weight.shape
        if outputs % CHANNEL_STEP or inputs % CHANNEL_STEP:
            return False
        if (kernel_size, self.stride) == (5, 1):
            return side >= TILED_SIDE // 2
        is_large = min(outputs, inputs) >= _WIDE_CHANNELS and side >= TILED_SIDE
        return is_large and (kernel_size, self.stride) in ((3, 1), (5, 2))


def leading_convs(modules: Sequence[nn.Module]) -> tuple[list[ConvLayer], int]:
    """The convolutions with which `modules` begin, and how many of the modules they stand for."""
    layers: list[ConvLayer] = []
    for count, module in enumerate(modules):
        if layer := _from_module(module):
            layers.append(layer)
        elif not (layers and type(module) in _ANY_LAYOUT and is_unmodified(module, type(module))):
            return layers, count
        elif type(module) is nn.ReLU and not layers[-1].followers:
            layers[-1].relu = True
        else:
            layers[-1].followers.append(module)
    return layers, len(modules)


class ConvRun:
    """`layers` in a row, for an input of the shape and the device of `x`: [B, channels, height, width]."""

    def __init__(self, layers: Sequence[ConvLayer], x: Tensor) -> None:
        self._layers = layers
        self.batch_size = len(x)
        self._on_cpu = x.is_cpu
        self._input_values = x.shape[1:].numel()
        self._output_values = []  # of one image, after each layer
        self._gains = []
        multiplications = []
        height, width = x.shape[2:]
        for layer in layers:
            self._gains.append(layer.gains_from_winograd(min(height, width)))
            multiplications.append(layer.weight.numel() * height * width)
            height *= layer.stride
            width *= layer.stride
            self._output_values.append(len(layer.weight) * height * width)
        self._multiplications = sum(multiplications)
        self._costliest = multiplications.index(max(multiplications))

    def why_not_faster(self) -> str | None:
        """What makes torch's own layers as good, if anything."""
        if self._on_cpu:
            if not any(self._gains):
                return "torch is as fast as our CPU kernel at these convolutions' sizes"
        elif not (self._narrows and NARROWING * self._input_values <= max(self._output_values)):
            return "on a GPU, copying its images to channels-last and back would move more bytes than fusing saves"
        elif not any(layer.relu and layer.bias is not None for layer in self._layers):
            return "on a GPU we fuse a convolution's bias and ReLU, and it has no such pair"
        return None

    @property
    def min_batch_size(self) -> int:
        """Fewer images would not win back the time that our ops spend in Python."""
        if self._on_cpu:
            return math.ceil(_MIN_MULTIPLICATIONS_CPU / self._multiplications)
        return math.ceil(_MIN_VALUES_GPU / max(self._output_values))

    @property
    def path(self) -> str:
        """What runs, for the report and for `explain`."""
        if self.recomputes:
            return "Winograd kernels, in chunks that the backward pass recomputes"
        return "Winograd kernels" if self._on_cpu else "channels-last, with fused bias and ReLU"

    @property
    def recomputes(self) -> bool:
        """Whether it works in chunks, and repeats them in the backward pass. Only Winograd's savings pay for that."""
        images_are_independent = not any(layer.followers for layer in self._layers)
        return self._on_cpu and self._narrows and images_are_independent and self._gains[self._costliest]

    def __call__(self, x: Tensor) -> Tensor:
        """The last layer's output, in the memory format that torch would give it."""
        channels_last = any(map(_is_channels_last, (x, *(layer.weight for layer in self._layers))))
        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        if not self.recomputes:
            return self._run(x, memory_format)

        chunk_values = _CHUNK_VALUES * max(torch.get_num_threads(), 2)
        chunk_size = max(chunk_values // max(self._output_values), _MIN_CHUNK_SIZE)
        *earlier, last = x.chunk(math.ceil(len(x) / chunk_size))
        run: Callable[..., Tensor] = self._run
        if any_needs_grad([x, *(tensor for layer in self._layers for tensor in (layer.weight, layer.bias))]):
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        parts = [run(chunk, memory_format) for chunk in earlier]
        # The backward pass starts with the last chunk, so keeping that one costs no memory.
        return torch.cat([*parts, self._run(last, memory_format)])

    @property
    def _narrows(self) -> bool:
        return NARROWING * self._output_values[-1] <= max(self._output_values)

    def _run(self, x: Tensor, memory_format: torch.memory_format) -> Tensor:
        *layers, last = self._layers
        hidden = layers.pop() if layers and _fuses_with_readout(layers[-1], last) else None
        x = x.contiguous(memory_format=torch.channels_last)
        for layer in layers:
            x = layer(x)
        if hidden is None:
            x = last.convolve(x, relu=False)
        else:
            assert hidden.bias is not None
            assert last.bias is not None
            x = hidden.convolve(x, bias=False, relu=False)
            pixels = x.permute(0, 2, 3, 1).flatten(1, 2)
            x = rectified_readout(pixels, hidden.bias, last.weight.flatten(1), last.bias).unflatten(2, x.shape[2:])
        # Before the activation, which would otherwise keep a second copy for its backward pass.
        x = x.contiguous(memory_format=memory_format)
        if last.relu:
            x = x.relu_()
        for follower in last.followers:
            x = follower(x)
        return x


def why_no_kernels(x: object) -> str | None:
    """What keeps our convolutions and our matmul from taking `x`, if anything."""
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or x.numel() == 0:
        return "its input is empty, or no plain tensor"
    # Only a proof gets here under the reference backend, and it has to see the same rearrangement.
    if not backend.shortcuts_allowed():
        return None
    if not x.is_cpu:
        return None if fuses_bias_relu(x) else f"we have no kernels for {x.dtype} on {x.device.type}"
    if not (backend.prefers_own_matmul(x) and backend.runs_cpu_kernels(x)):
        return "our CPU kernels are faster only in float32 without autocast, and with vector instructions"
    return None


def as_conv_layer(weight: Tensor, bias: Tensor | None, options: ConvOptions) -> ConvLayer | None:
    """None unless this is a dense, square convolution whose zero padding keeps or doubles each side."""
    if not is_plain(weight) or weight.ndim != 4:
        return None
    kernel_size = weight.shape[2]
    is_dense = options.groups == 1 and _both_are(options.dilation, 1)
    is_centred = kernel_size % 2 == 1 and (options.padding == "same" or _both_are(options.padding, kernel_size // 2))
    if not (is_dense and is_centred and weight.shape[3] == kernel_size):
        return None
    if not options.transposed:
        return ConvLayer(weight, bias, transposed=False, stride=1) if _both_are(options.stride, 1) else None
    for stride in (1, 2):
        if _both_are(options.stride, stride) and _both_are(options.output_padding, stride - 1):
            return ConvLayer(weight.transpose(0, 1), bias, transposed=True, stride=stride)
    return None


def _both_are(sides: Sides | str, size: int) -> bool:
    return sides in (size, (size, size), [size, size])


def _from_module(module: nn.Module) -> ConvLayer | None:
    if not (isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and type(module) in (nn.Conv2d, nn.ConvTranspose2d)):
        return None
    if not is_unmodified(module, type(module)) or module.padding_mode != "zeros":
        return None
    options = ConvOptions(**{name: getattr(module, name) for name in ConvOptions._fields})
    return as_conv_layer(module.weight, module.bias, options)


def _fuses_with_readout(hidden: ConvLayer, last: ConvLayer) -> bool:
    """Whether `rectified_readout` computes the bias and the ReLU of `hidden`, and the convolution of `last`."""
    outputs, inputs, kernel_size, _ = last.weight.shape
    is_readout = kernel_size == 1 and last.stride == 1 and outputs <= MAX_OUTPUTS and inputs <= MAX_WIDTH
    return is_readout and hidden.relu and not hidden.followers and hidden.bias is not None and last.bias is not None


def _is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and x.stride(3) > 1
