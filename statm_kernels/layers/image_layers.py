"""A convolution and a position embedding, with the padding and initialisation of the published Flax layers."""

import torch
from torch import Tensor, nn

from statm_kernels.layers.initializers import lecun_linear, lecun_normal_
from statm_kernels.ops.convolution.op import conv, doubling_conv


class Conv(nn.Module):
    """A convolution with "SAME" padding."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.stride = stride
        self.weight = nn.Parameter(lecun_normal_(torch.empty(outputs, inputs, kernel, kernel), inputs * kernel**2))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.weight, self.bias)

    def forward_relu(self, x: Tensor) -> Tensor:
        """For `then_relu`."""
        return self.convolve(x, self.weight, self.bias, relu=True)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        """This layer's convolution of [B, C, H, W], with any weights."""
        return conv(x, weight, bias, self.stride, relu)

    def extra_repr(self) -> str:
        outputs, inputs, kernel, _ = self.weight.shape
        return f"{inputs}, {outputs}, kernel={kernel}, stride={self.stride}"


class DoublingConv(Conv):
    """A transposed 5x5 convolution of stride 2. `late` is as for `doubling_conv`."""

    def __init__(self, inputs: int, outputs: int, late: bool) -> None:
        super().__init__(inputs, outputs, kernel=5, stride=2)
        self.late = late

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        return doubling_conv(x, weight, bias, relu, self.late)


def position_grid(side: int, device: torch.device | None = None) -> Tensor:
    """(row, column) coordinates from -1 to 1, both ends included: [side, side, 2]."""
    axis = torch.linspace(-1, 1, side, device=device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)


class PositionEmbedding(nn.Module):
    """Adds a linear function of the position to [..., side, side, C]. Either side may be 1, to be broadcast.

    In the style "torch", a position is (row, column, 1 - row, 1 - column), each from 0 to 1. STEVE's
    style, "centres", puts the column first and takes each cell's centre.
    """

    def __init__(self, side: int, channels: int, scale: float = 1.0, style: str = "flax") -> None:
        super().__init__()
        self.side, self.scale, self.style = side, scale, style
        self.project = lecun_linear(2 if style == "flax" else 4, channels)

    @property
    def grid(self) -> Tensor:
        """The positions, [side, side, 2 or 4], in the weights' dtype."""
        return self._positions(next(self.parameters()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(self._positions(x))

    def _positions(self, like: Tensor) -> Tensor:
        """Computed at every call: no state dict would fill a buffer again after `to_empty`."""
        grid = position_grid(self.side, like.device)
        if self.style == "centres":
            grid = grid.flip(2) * (1 - 1 / self.side)
        if self.style != "flax":
            grid = torch.cat([1 + grid, 1 - grid], dim=2) / 2
        return (grid if self.scale == 1 else self.scale * grid).to(like.dtype)
