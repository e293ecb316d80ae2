"""The frame encoder of STEVE and of SlotFormer's SAVi, and their slot attention."""

import math

import torch
from torch import Tensor, nn

from statm_kernels import SlotAttention
from statm_kernels.toolkit import Conv, Linear, PositionEmbedding, ReLUSequential


class PlainEncoder(nn.Module):
    """Four 5x5 convolutions, a position embedding and an MLP: [B, T, 3, size, size] to [B, T, side * side, dim].

    Args:
        size: the side of a frame.
        stride: of the first convolution.
        hidden: the channels between the convolutions.
        channels: those after the last.
        dim: the width of the features.
        style: that of `PositionEmbedding`.
        signed: whether pixels are first mapped from [0, 1] to [-1, 1].
    """

    def __init__(self, size: int, stride: int, hidden: int, channels: int, dim: int, style: str, signed: bool) -> None:
        super().__init__()
        self.side = math.ceil(size / stride)
        self.signed = signed
        # The first convolution is built last, as the order decides which weights a seed gives.
        later = [Conv(hidden, hidden, 5), Conv(hidden, hidden, 5), Conv(hidden, channels, 5)]
        first = nn.Conv2d(3, hidden, 5, stride=stride, padding=2)
        self.convs = ReLUSequential(first, *later, relu_after=range(3))
        self.position = PositionEmbedding(self.side, channels, style=style)
        self.mlp = ReLUSequential(nn.LayerNorm(channels), Linear(channels, dim), Linear(dim, dim), relu_after=[1])

    def forward(self, video: Tensor) -> Tensor:
        frames = video.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        if self.signed:
            frames = 2 * frames - 1
        maps = self.convs(frames).permute(0, 2, 3, 1)
        features = self.mlp(self.position(maps))
        return features.view(*video.shape[:2], self.side**2, -1)


def plain_corrector(
    dim: int, features: int, iterations: int, mlp_dim: int, epsilon: float, mlp_on_last: bool
) -> SlotAttention:
    """Slot attention as the PyTorch code of STEVE and SlotFormer has it. The arguments are `SlotAttention`'s."""
    return SlotAttention(
        dim,
        features,
        iterations,
        mlp_dim=mlp_dim,
        mlp_on_last=mlp_on_last,
        epsilon=epsilon,
        epsilon_on="weights",
        gate_biases=True,
        norm_eps=1e-5,
    )


@torch.no_grad()
def init_torch_defaults(*modules: nn.Module) -> None:
    """Redraw the linear layers and convolutions with torch's default initialisation. Ours default to Flax's."""
    for module in modules:
        for layer in module.modules():
            if isinstance(layer, nn.Linear | Conv):
                fan_in = layer.weight[0].numel()
                bound = fan_in**-0.5
                for parameter in layer.parameters():
                    parameter.uniform_(-bound, bound)
