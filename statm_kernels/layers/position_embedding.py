"""`PositionEmbedding`, the learned linear code of a pixel's position that slot models add to their feature maps."""

import torch
from torch import Tensor, nn

from statm_kernels.layers.linear import Linear


def position_grid(side: int, device: torch.device | None = None) -> Tensor:
    """(row, column) coordinates from -1 to 1, both ends included: [side, side, 2]."""
    axis = torch.linspace(-1, 1, side, device=device)
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=-1)


class PositionEmbedding(nn.Module):
    """Adds a linear function of the position to a square feature map.

    Args:
        side, channels: of the feature map.
        scale: multiplies the coordinates.
        style: what the coordinates are.
            "flax": (row, column), each from -1 to 1.
            "torch": (row, column, 1 - row, 1 - column), each from 0 to 1.
            "centres": STEVE's. As "torch", but with the column first, and at the centre of each cell.
    """

    def __init__(self, side: int, channels: int, scale: float = 1.0, style: str = "flax") -> None:
        super().__init__()
        self.side = side
        self.scale = scale
        self.style = style
        self.project = Linear(2 if style == "flax" else 4, channels, init="lecun")

    @property
    def grid(self) -> Tensor:
        """The coordinates, [side, side, 2 or 4], in the weights' dtype."""
        return self._coordinates(like=next(self.parameters()))

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [..., side, side, channels], or can be broadcast to that."""
        return x + self.project(self._coordinates(like=x))

    def _coordinates(self, like: Tensor) -> Tensor:
        """Computed at every call: no state dict would fill a buffer again after `to_empty`."""
        grid = position_grid(self.side, like.device)
        if self.style == "centres":
            grid = grid.flip(2) * (1 - 1 / self.side)
        if self.style != "flax":
            grid = torch.cat([1 + grid, 1 - grid], dim=2) / 2
        if self.scale != 1:
            grid = self.scale * grid
        return grid.to(like.dtype)
