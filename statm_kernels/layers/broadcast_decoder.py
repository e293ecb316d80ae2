"""`BroadcastDecoder`, the spatial broadcast decoder of SAVi and Slot Attention (Watters et al., 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.image_layers import Conv, DoublingConv, PositionEmbedding
from statm_kernels.layers.initializers import lecun_linear
from statm_kernels.layers.mixture_decoder import MixtureDecoder
from statm_kernels.layers.relu_sequential import then_relu
from statm_kernels.ops.convolution.op import CHANNEL_STEP, in_float32_if_faster
from statm_kernels.ops.linear.op import linear
from statm_kernels.ops.readout import rectified_readout
from statm_kernels.ops.readout.op import MAX_OUTPUTS, MAX_WIDTH
from statm_kernels.runtime.checks import expect_choice, expect_positive
from statm_kernels.runtime.unmodified import expect_readable, expect_writable, is_unmodified, is_unmodified_with_bias

_KERNEL = 5


def _widened(weights: list[Tensor], more: int) -> list[Tensor]:
    """Each layer's weight and bias with that many idle hidden channels, which let the faster convolution run."""
    if not more:
        return weights
    *convs, readout, readout_bias = weights
    for number, x in enumerate(convs):
        convs[number] = functional.pad(x, (0, more) if x.ndim == 1 else (0, 0, 0, 0, 0, more * (number > 0), 0, more))
    return [*convs, functional.pad(readout, (0, more)), readout_bias]


class BroadcastDecoder(MixtureDecoder):
    """Tiles each slot over a small grid, adds a position embedding, and grows that to the frame with 5x5 convolutions.

    If a layer has been edited, and under `use_backend("reference")`, it runs as just described, on all slots at once.

    Args:
        dim: the slot width D.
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
        if size % (growth := 2 ** list(strides).count(2)):
            raise ValueError(f"size must be a multiple of {growth}, by which the decoder grows, got {size}")
        super().__init__(dim, size, channels)
        self.strides, self.style = tuple(strides), style
        self.position = PositionEmbedding(size // growth, dim, style=style)
        self.convs: Any = nn.ModuleList()
        for stride in strides:
            inputs = hidden if self.convs else dim
            late = style == "flax"
            self.convs.append(Conv(inputs, hidden, _KERNEL) if stride == 1 else DoublingConv(inputs, hidden, late))
        self.readout = lecun_linear(hidden, 1 + channels)

    @torch.no_grad()
    def load_layers(self, position: nn.Linear, convs: Sequence[nn.Module], readout: nn.Conv2d, logit: int = -1) -> None:
        """Copy an ordinary PyTorch decoder into one of style "torch". `logit` is the readout's mask channel."""
        for source in (position, *convs, readout):
            expect_readable(source, nn.Linear, nn.Conv2d, nn.ConvTranspose2d)
        for own in (self.position.project, *self.convs, self.readout):
            expect_writable(own, nn.Linear, Conv, DoublingConv)
        weights = {"position.project.weight": position.weight, "position.project.bias": position.bias}
        for number, (layer, stride) in enumerate(zip(convs, self.strides, strict=True)):
            transposed = isinstance(layer, nn.ConvTranspose2d)
            usual = (layer.stride, layer.padding, layer.dilation) == ((stride,) * 2, (2, 2), (1, 1))
            if self.style != "torch" or not usual or layer.output_padding != (stride - 1,) * 2:
                raise ValueError(f'{layer} does not pad as layer {number} of a decoder of style "torch" does')
            conv: Any = layer
            weight = conv.weight.transpose(0, 1).flip(2, 3) if transposed else conv.weight
            weights |= {f"convs.{number}.weight": weight, f"convs.{number}.bias": conv.bias}
        order = list(range(readout.out_channels))
        order.insert(0, order.pop(logit))
        final: Any = readout
        weights |= {"readout.weight": final.weight.flatten(1)[order], "readout.bias": final.bias[order]}
        for name, parameter in self.named_parameters():
            if weights[name] is None or weights[name].shape != parameter.shape:
                raise ValueError(f"the layers' {name} must have shape {list(parameter.shape)}")
        self.load_state_dict(weights)

    def has_unmodified_layers(self) -> bool:
        if not (is_unmodified(self.position, PositionEmbedding) and is_unmodified(self.position.project, nn.Linear)):
            return False
        if not is_unmodified_with_bias(self.readout, nn.Linear) or len(self.convs) != len(self.strides):
            return False
        hidden = self.readout.in_features
        return all(
            is_unmodified_with_bias(conv, Conv if stride == 1 else DoublingConv)
            and conv.weight.shape == (hidden, hidden if number else self.dim, _KERNEL, _KERNEL)
            for number, (conv, stride) in enumerate(zip(self.convs, self.strides, strict=True))
        )

    def call_layers(self, slots: Tensor) -> Tensor:
        x = self.position(slots[:, None, None]).permute(0, 3, 1, 2)
        for conv in self.convs:
            x = then_relu(conv, x)
        return self.readout(x.flatten(2).mT).mT

    def shared(self) -> list[Tensor]:
        with in_float32_if_faster(self.readout.weight):
            return self._shared()

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        slots = slots.to(shared[-1].dtype) if torch.is_autocast_enabled("cpu") else slots
        with in_float32_if_faster(self.readout.weight):
            return self._decode(slots, shared, outputs)

    def _shared(self) -> list[Tensor]:
        weights = [x for layer in (*self.convs, self.readout) for x in (layer.weight, layer.bias)]
        placed = self.position(self.readout.bias.new_zeros(())).permute(2, 0, 1)[None]
        if not self._shortcuts:
            return [placed, *weights]
        if placed.is_cpu and self.readout.in_features > CHANNEL_STEP:
            weights = _widened(weights, -self.readout.in_features % CHANNEL_STEP)
        # The first layer is linear. So its part for the positions is the same for all slots, and its part for a slot is
        # the sum of the slot's products with those taps that fall inside the grid.
        first, first_bias, *rest = weights
        taps = torch.eye(_KERNEL**2, dtype=first.dtype, device=first.device).view(-1, 1, _KERNEL, _KERNEL)
        inside = self._layer(0, torch.ones_like(placed[:, :1]), taps, None, False)[0].flatten(1).T
        by_position = self._layer(0, placed, first, first_bias, False).permute(0, 2, 3, 1)
        return [by_position, inside, first.permute(2, 3, 0, 1).flatten(0, 2), *rest]

    def _decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        *weights, readout, readout_bias = shared
        readout, readout_bias, last = readout[:outputs], readout_bias[:outputs], len(self.strides) - 1
        if not self._shortcuts:
            x = slots[:, :, None, None] + weights[0]
            for number in range(last + 1):
                x = self._layer(number, x, weights[2 * number + 1], weights[2 * number + 2], True)
            return functional.linear(x.flatten(2).mT, readout, readout_bias).mT
        by_position, inside, by_tap, *rest = weights
        hidden = by_position.shape[3]
        sums = inside @ linear(slots, by_tap).unflatten(1, (-1, hidden))
        x = (sums.unflatten(1, by_position.shape[1:3]) + by_position).relu_().permute(0, 3, 1, 2)
        for number in range(1, last):
            x = self._layer(number, x, rest[2 * number - 2], rest[2 * number - 1], True)
        x = self._layer(last, x, rest[-2], None, False)
        return rectified_readout(x.permute(0, 2, 3, 1).flatten(1, 2), rest[-1], readout, readout_bias)

    @property
    def _shortcuts(self) -> bool:
        fits = self.readout.in_features <= MAX_WIDTH and self.readout.out_features <= MAX_OUTPUTS
        return fits and len(self.strides) > 1

    def _layer(self, number: int, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return self.convs[number].convolve(x, weight, bias, relu)

    def extra_repr(self) -> str:
        return f"size={self.size}, strides={self.strides}, style={self.style!r}"
