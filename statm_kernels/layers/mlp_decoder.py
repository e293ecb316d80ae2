"""`MLPDecoder`, the decoder of DINOSAUR (Seitzer et al., 2023), VideoSAUR and SlotContrast.

Shapes: F frames, N slots in a frame, D slot size, P patches, C channels.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from statm_kernels.layers.linear import Linear
from statm_kernels.ops.mlp_mixture.reference import mlp_mixture_reference
from statm_kernels.runtime.checks import expect_positive


class MLPDecoder(nn.Module):
    """Adds each slot to each patch's learned position, and decodes the sum with a ReLU MLP."""

    def __init__(self, dim: int, patches: int, channels: int, hidden: Sequence[int] = (1024, 1024, 1024)) -> None:
        expect_positive(dim=dim, patches=patches, channels=channels, hidden_layers=len(hidden))
        super().__init__()
        self.dim = dim
        self.patches = patches
        self.channels = channels
        self.position = nn.Parameter(torch.randn(patches, dim) * dim**-0.5)
        self.layers = nn.ModuleList(Linear(*sizes) for sizes in pairwise([dim, *hidden, channels + 1]))
        for layer in self.layers:
            nn.init.zeros_(layer.bias)

    def forward(self, slots: Tensor, absent: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The masks, [..., N, P], and the features, [..., P, C]."""
        return decode_patches(slots, self.position, list(self.layers), absent)

    def masks(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """The masks alone, [..., N, P]."""
        return self(slots, absent)[0]

    @torch.no_grad()
    def labels(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """Each patch's slot, [..., P]. A tie goes to the lowest."""
        return self.masks(slots, absent).max(dim=-2).indices

    def squared_error(
        self, slots: Tensor, target: Tensor, absent: Tensor | None = None, counted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features' squared error summed over everything; and its sum in each channel, which has no gradient."""
        error = self(slots, absent)[1] - target.detach()
        if counted is not None:
            error = torch.where(counted[..., None, None], error, 0)
        by_channel = error.square().reshape(-1, self.channels).sum(0)
        return by_channel.sum(), by_channel.detach()


def decode_patches(
    slots: Tensor, position: Tensor, layers: Sequence[nn.Module], absent: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`MLPDecoder.forward` on another module's position table, [P, D], and linear layers."""
    if absent is not None:
        slots = torch.where(absent.to(slots.device)[..., None], slots[..., :1, :], slots)
    leading = slots.shape[:-2]
    masks, features = mlp_mixture_reference(slots.reshape(leading.numel(), *slots.shape[-2:]), position, layers)
    return masks.view(*leading, *masks.shape[1:]), features.view(*leading, *features.shape[1:])
