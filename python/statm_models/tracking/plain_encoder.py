"""The frame encoder of STEVE and of SlotFormer's SAVi, and their slot attention."""

from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels import SlotAttention
from statm_kernels.toolkit import Conv, Linear, PositionEmbedding, ReLUSequential


class PlainEncoder(nn.Module):
    """Four 5x5 convolutions, a position embedding and an MLP: [B, T, 3, size, size] to [B, T, side * side, dim]."""

    def __init__(self, size: int, stride: int, hidden: int, channels: int, dim: int, style: str, signed: bool) -> None:
        super().__init__()
        self.side, self.signed = -(-size // stride), signed
        later = Conv(hidden, hidden, 5), Conv(hidden, hidden, 5), Conv(hidden, channels, 5)
        self.convs = ReLUSequential(nn.Conv2d(3, hidden, 5, stride, 2), *later, relu_after=range(3))
        self.position = PositionEmbedding(self.side, channels, style=style)
        self.mlp = ReLUSequential(nn.LayerNorm(channels), Linear(channels, dim), Linear(dim, dim), relu_after=[1])

    def forward(self, video: Tensor) -> Tensor:
        x = video.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        x = self.convs(2 * x - 1 if self.signed else x)
        return self.mlp(self.position(x.permute(0, 2, 3, 1))).view(*video.shape[:2], self.side**2, -1)


def plain_corrector(
    dim: int, features: int, iterations: int, mlp_dim: int, epsilon: float, mlp_on_last: bool
) -> SlotAttention:
    options: dict[str, Any] = {"epsilon": epsilon, "epsilon_on": "weights", "gate_biases": True, "norm_eps": 1e-5}
    return SlotAttention(dim, features, iterations, mlp_dim=mlp_dim, mlp_on_last=mlp_on_last, **options)


@torch.no_grad()
def start_as_torch_does(*modules: nn.Module) -> None:
    """Our layers start as Flax's do."""
    for part in (part for module in modules for part in module.modules()):
        if isinstance(part, nn.Linear | Conv):
            bound = part.weight[0].numel() ** -0.5
            for parameter in part.parameters():
                parameter.uniform_(-bound, bound)
