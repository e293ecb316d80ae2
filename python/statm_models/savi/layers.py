"""Convolutions and the position embedding, with the padding and initialisation of the published Flax layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.initializers import dense, lecun_normal_


class Conv(nn.Module):
    """A convolution with "SAME" padding, whose odd pixel goes to the bottom and right."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, bias: bool = True) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.weight = nn.Parameter(lecun_normal_(torch.empty(outputs, inputs, kernel, kernel), inputs * kernel**2))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = (max(self.kernel - (side % self.stride or self.stride), 0) for side in x.shape[2:])
        if rows % 2 or columns % 2:
            x = functional.pad(x, (0, columns % 2, 0, rows % 2))
        return functional.conv2d(x, self.weight, self.bias, self.stride, (rows // 2, columns // 2))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}, kernel={self.kernel}, stride={self.stride}"


class TransposedConv(Conv):
    """Flax's "SAME" transposed convolution, which multiplies each side by the stride."""

    def forward(self, x: Tensor) -> Tensor:
        # Flax does not flip the kernel, and drops from the end the rows that PyTorch's symmetric padding leaves over.
        weight = self.weight.flip(2, 3).transpose(0, 1)
        y = functional.conv_transpose2d(x, weight, self.bias, self.stride, (self.kernel - self.stride) // 2)
        return y[:, :, : x.shape[2] * self.stride, : x.shape[3] * self.stride]


def position_grid(side: int, device: torch.device | None = None) -> Tensor:
    """(row, column) coordinates from -1 to 1, both ends included: [side, side, 2]."""
    axis = torch.linspace(-1, 1, side, device=device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)


class PositionEmbedding(nn.Module):
    """Adds a linear function of the position to [..., side, side, C]. Either side may be 1, to be broadcast."""

    grid: Tensor

    def __init__(self, side: int, channels: int, scale: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("grid", scale * position_grid(side), persistent=False)
        self.project = dense(2, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.project(self.grid)
