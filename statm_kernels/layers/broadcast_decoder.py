"""`BroadcastDecoder`, the spatial broadcast decoder of SAVi and Slot Attention (Watters et al., 2019).

Shapes: S slots that are decoded, D slot size, P pixels.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.conv import Conv
from statm_kernels.layers.doubling_conv import DoublingConv
from statm_kernels.layers.linear import LINEAR_TYPES, Linear, is_unmodified_linear
from statm_kernels.layers.mixture_decoder import MixtureDecoder
from statm_kernels.layers.position_embedding import PositionEmbedding
from statm_kernels.layers.relu_sequential import then_relu
from statm_kernels.ops.convolution.bias_relu import bias_relu
from statm_kernels.ops.convolution.op import CHANNEL_STEP, in_float32_if_faster, mirror, transposed_conv
from statm_kernels.ops.linear.op import linear
from statm_kernels.ops.readout import rectified_readout
from statm_kernels.ops.readout.op import MAX_OUTPUTS, MAX_WIDTH
from statm_kernels.runtime.checks import expect_choice, expect_positive
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.unmodified import expect_readable, expect_writable, is_unmodified, is_unmodified_with_bias

_KERNEL = 5


class _Weights(NamedTuple):
    """Those of one convolution, or of the readout."""

    weight: Tensor
    bias: Tensor


class BroadcastDecoder(MixtureDecoder):
    """Tiles each slot over a small grid, adds a position embedding, and grows that to the frame with 5x5 convolutions.

    If a layer has been edited, and under `use_backend("reference")`, it runs as just described, on all slots at once.
    `MixtureDecoder` documents the methods.

    Args:
        dim: the slot size D.
        size: the side of the image.
        channels: of the image.
        hidden: the convolutions' channels.
        strides: of each convolution. One of 2 is transposed, and doubles the side.
        style: "flax" places and pads as SAVi's code does. "torch" is as in most PyTorch code: four coordinates from 0
            to 1, and `ConvTranspose2d(padding=2, output_padding=1)`.
    """

    def __init__(
        self,
        dim: int = 128,
        size: int = 64,
        channels: int = 3,
        hidden: int = 64,
        strides: Sequence[int] = (2, 2, 2, 1),
        style: str = "flax",
    ) -> None:
        expect_positive(dim=dim, size=size, channels=channels, hidden=hidden, layers=len(strides))
        expect_choice("style", style, ("flax", "torch"))
        for stride in strides:
            expect_choice("each of the strides", stride, (1, 2))
        growth = 2 ** list(strides).count(2)
        if size % growth:
            raise ValueError(f"size must be a multiple of {growth}, by which the decoder grows, got {size}")
        super().__init__(dim, size, channels)
        self.strides = tuple(strides)
        self.style = style
        self.position = PositionEmbedding(size // growth, dim, style=style)
        self.convs = nn.ModuleList()
        for index, stride in enumerate(strides):
            inputs = hidden if index else dim
            conv = Conv(inputs, hidden, _KERNEL) if stride == 1 else DoublingConv(inputs, hidden, late=style == "flax")
            self.convs.append(conv)
        self.readout = Linear(hidden, 1 + channels, init="lecun")

    @torch.no_grad()
    def load_layers(
        self, position: nn.Linear, convs: Sequence[nn.Conv2d | nn.ConvTranspose2d], readout: nn.Conv2d, logit: int = -1
    ) -> None:
        """Copy an ordinary PyTorch decoder into one of style "torch".

        Args:
            position: from the four coordinates to the slot size.
            convs: one for each of `strides`.
            readout: the 1x1 convolution that gives the image's channels and the mask's logit.
            logit: which of its channels is the logit.
        """
        for source in (position, *convs, readout):
            expect_readable(source, *LINEAR_TYPES, nn.Conv2d, nn.ConvTranspose2d)
        for own in (self.position.project, *self.convs, self.readout):
            expect_writable(own, *LINEAR_TYPES, Conv, DoublingConv)

        weights: dict[str, Tensor | None] = {}
        weights["position.project.weight"] = position.weight
        weights["position.project.bias"] = position.bias
        for index, (conv, stride) in enumerate(zip(convs, self.strides, strict=True)):
            if self.style != "torch" or not _has_usual_padding(conv, stride):
                raise ValueError(f'{conv} does not pad as layer {index} of a decoder of style "torch" does')
            transposed = isinstance(conv, nn.ConvTranspose2d)
            weights[f"convs.{index}.weight"] = conv.weight.transpose(0, 1).flip(2, 3) if transposed else conv.weight
            weights[f"convs.{index}.bias"] = conv.bias
        logit_first = list(range(readout.out_channels))
        logit_first.insert(0, logit_first.pop(logit))
        weights["readout.weight"] = readout.weight.flatten(1)[logit_first]
        weights["readout.bias"] = None if readout.bias is None else readout.bias[logit_first]

        for name, parameter in self.named_parameters():
            weight = weights[name]
            if weight is None or weight.shape != parameter.shape:
                raise ValueError(f"the layers' {name} must have shape {list(parameter.shape)}")
        self.load_state_dict(weights)

    def has_unmodified_layers(self) -> bool:
        if not (is_unmodified(self.position, PositionEmbedding) and is_unmodified_linear(self.position.project)):
            return False
        if not is_unmodified_linear(self.readout, bias=True) or len(self.convs) != len(self.strides):
            return False
        hidden = self.readout.in_features
        return all(
            is_unmodified_with_bias(conv, Conv if stride == 1 else DoublingConv)
            and conv.weight.shape == (hidden, hidden if index else self.dim, _KERNEL, _KERNEL)
            and (stride == 1 or conv.late == (self.style == "flax"))
            for index, (conv, stride) in enumerate(zip(self.convs, self.strides, strict=True))
        )

    def call_layers(self, slots: Tensor) -> Tensor:
        x = self.position(slots[:, None, None]).permute(0, 3, 1, 2)
        for conv in self.convs:
            x = then_relu(conv, x)
        return self.readout(x.flatten(2).mT).mT

    def shared(self) -> list[Tensor]:
        with in_float32_if_faster(self.readout.weight):
            layers = [_Weights(layer.weight, layer.bias) for layer in (*self.convs, self.readout)]
            positions = self.position(self.readout.bias.new_zeros(())).permute(2, 0, 1)[None]  # [1, D, side, side]
            if not positions.is_cpu:
                *convs, readout = layers
                layers = [*map(self._for_cudnn, convs, self.strides), readout]
            if self._is_mirrored:
                positions = mirror(positions)
            if not self._takes_shortcuts:
                return [positions, *_flatten(layers)]
            hidden = self.readout.in_features
            if positions.is_cpu and hidden > CHANNEL_STEP:
                layers = _pad_hidden_channels(layers, -hidden % CHANNEL_STEP)
            first, *later = layers
            return [*self._fold_first_conv(first, positions), *_flatten(later)]

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        *weights, readout_weight, readout_bias = shared
        if torch.is_autocast_enabled("cpu"):
            slots = slots.to(readout_bias.dtype)
        with in_float32_if_faster(self.readout.weight):
            readout = _Weights(readout_weight[:outputs], readout_bias[:outputs])
            decode = self._decode_with_shortcuts if self._takes_shortcuts else self._decode_plainly
            decoded = decode(slots, weights, readout)
        return decoded.flip(2) if self._is_mirrored else decoded

    def extra_repr(self) -> str:
        return f"size={self.size}, strides={self.strides}, style={self.style!r}"

    @property
    def _takes_shortcuts(self) -> bool:
        """Whether the first convolution is folded into matmuls, and the last one's bias and ReLU into the readout."""
        fits_kernel = self.readout.in_features <= MAX_WIDTH and self.readout.out_features <= MAX_OUTPUTS
        return fits_kernel and len(self.strides) > 1

    @property
    def _is_mirrored(self) -> bool:
        """Whether the grid and the kernels are mirrored, and only the few channels of the result mirrored back.

        Otherwise `doubling_conv` would mirror the activations of each late layer on a GPU.
        """
        return self.style == "flax" and 2 in self.strides and not self.readout.weight.is_cpu

    def _for_cudnn(self, layer: _Weights, stride: int) -> _Weights:
        """A convolution's weights as a GPU reads them, so that no chunk has to flip, cast or copy them."""
        weight = layer.weight
        transposed = stride == 2
        if transposed != self._is_mirrored:  # each asks for a flip, and two cancel
            weight = mirror(weight)
        dtype = weight.dtype if weight.dtype == torch.float64 else autocast_dtype(weight.device.type) or weight.dtype
        first_axis = 1 if transposed else 0  # in memory
        stored = weight.transpose(0, first_axis).to(dtype, memory_format=torch.channels_last)
        return _Weights(stored.transpose(0, first_axis), layer.bias)

    def _fold_first_conv(self, first: _Weights, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split the first convolution, which is linear, into a part for the positions and a part for the slot.

        A slot is the same all over the grid. So at each pixel it meets the sum of the taps that fall inside the grid.

        Returns:
            from_positions: [height, width, hidden], the same for all slots.
            taps_inside: [height * width, taps], 1 where that tap of that pixel falls inside the grid.
            tap_weights: [taps * hidden, D].
        """
        identity = torch.eye(_KERNEL**2, dtype=first.weight.dtype, device=first.weight.device)
        one_tap_each = identity.view(-1, 1, _KERNEL, _KERNEL)
        ones = torch.ones_like(positions[:, :1])
        taps_inside = self._convolve(0, ones, one_tap_each, None)[0].flatten(1).T
        from_positions = self._convolve(0, positions, first.weight, first.bias).squeeze(0).permute(1, 2, 0)
        tap_weights = first.weight.permute(2, 3, 0, 1).flatten(0, 2)
        return from_positions, taps_inside, tap_weights

    def _decode_with_shortcuts(self, slots: Tensor, weights: list[Tensor], readout: _Weights) -> Tensor:
        from_positions, taps_inside, tap_weights, *later = weights
        *middle, last = _in_pairs(later)
        height, width, hidden = from_positions.shape
        by_tap = linear(slots, tap_weights).unflatten(1, (-1, hidden))
        from_slots = (taps_inside @ by_tap).unflatten(1, (height, width))
        x = bias_relu(from_slots, from_positions).permute(0, 3, 1, 2)
        for index, layer in enumerate(middle, start=1):
            x = self._convolve(index, x, layer.weight, layer.bias, relu=True)
        x = self._convolve(-1, x, last.weight, None)
        pixels = x.permute(0, 2, 3, 1).flatten(1, 2)  # [S, P, hidden]
        return rectified_readout(pixels, last.bias, readout.weight, readout.bias)

    def _decode_plainly(self, slots: Tensor, weights: list[Tensor], readout: _Weights) -> Tensor:
        positions, *convs = weights
        x = slots[:, :, None, None] + positions
        for index, layer in enumerate(_in_pairs(convs)):
            x = self._convolve(index, x, layer.weight, layer.bias, relu=True)
        return functional.linear(x.flatten(2).mT, readout.weight, readout.bias).mT

    def _convolve(self, index: int, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        """The convolution of layer `index`, with weights from `shared`."""
        if self.strides[index] == 2 and not x.is_cpu:
            return transposed_conv(x, weight, bias, relu)
        return cast(Conv, self.convs[index]).convolve(x, weight, bias, relu)


def _has_usual_padding(conv: nn.Conv2d | nn.ConvTranspose2d, stride: int) -> bool:
    return (
        conv.stride == (stride, stride)
        and conv.padding == (2, 2)
        and conv.dilation == (1, 1)
        and conv.output_padding == (stride - 1, stride - 1)
    )


def _pad_hidden_channels(layers: list[_Weights], extra: int) -> list[_Weights]:
    """The convolutions and the readout with `extra` idle hidden channels, which let the faster convolution run."""
    if not extra:
        return layers
    *convs, readout = layers
    padded = []
    for index, conv in enumerate(convs):
        extra_inputs = extra if index else 0
        weight = functional.pad(conv.weight, (0, 0, 0, 0, 0, extra_inputs, 0, extra))
        padded.append(_Weights(weight, functional.pad(conv.bias, (0, extra))))
    return [*padded, _Weights(functional.pad(readout.weight, (0, extra)), readout.bias)]


def _flatten(layers: Iterable[_Weights]) -> list[Tensor]:
    """Autograd follows only a flat list of tensors through `chunked_sum`."""
    return [tensor for layer in layers for tensor in layer]


def _in_pairs(tensors: list[Tensor]) -> list[_Weights]:
    """The inverse of `_flatten`."""
    return [_Weights(weight, bias) for weight, bias in zip(tensors[::2], tensors[1::2], strict=True)]
