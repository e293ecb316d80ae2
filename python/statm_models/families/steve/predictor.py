"""STEVE's predictor, with or without STATM's attention over the past."""

from typing import cast

from torch import Tensor, nn

from statm_kernels import RingMemory, TimeSpaceAttention
from statm_kernels.toolkit import Linear, ReLUSequential
from statm_models.families.steve.config import STEVEConfig


def feed_forward(dim: int) -> nn.Sequential:
    """A layer norm, and an MLP whose hidden layer is four times as wide as `dim`."""
    return ReLUSequential(nn.LayerNorm(dim), Linear(dim, 4 * dim), Linear(4 * dim, dim), relu_after=[1])


class _Block(nn.Module):
    def __init__(self, config: STEVEConfig, first: bool) -> None:
        super().__init__()
        self.first = first
        self.onto_input = config.residual == "input"
        self.norm = nn.LayerNorm(config.dim)
        self.mlp = feed_forward(config.dim)
        self.attention = TimeSpaceAttention(
            config.dim, config.heads, None, config.capacity, config.temporal, bias=False
        )

    def forward(self, x: Tensor, memory: RingMemory | None) -> tuple[Tensor, RingMemory | None]:
        normed = self.norm(x)
        if self.first:  # in STEVE, the first block's residual is its normed input
            x = normed
        update, memory = self.attention(normed, memory)
        attended = x + update
        residual = x if self.onto_input else attended
        return residual + self.mlp(attended), memory


class Predictor(nn.Module):
    """Pre-norm transformer blocks from a frame's slots [B, N, D] to the next frame's."""

    def __init__(self, config: STEVEConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(config, first=number == 0) for number in range(config.predictor_blocks))
        self.norm = nn.LayerNorm(config.dim)

    @property
    def capacity(self) -> int | None:
        """How many frames each block remembers. None is all."""
        return self.attentions()[0].capacity

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        for attention in self.attentions():
            attention.capacity = RingMemory(capacity).capacity  # the ring checks the value

    def attentions(self) -> list[TimeSpaceAttention]:
        """Each block's attention layer."""
        return [cast(TimeSpaceAttention, block.attention) for block in self.blocks]

    def forward(
        self, slots: Tensor, memory: tuple[RingMemory, ...] | None = None
    ) -> tuple[Tensor, tuple[RingMemory, ...] | None]:
        """Each block remembers its own inputs, in its own ring. With no attention over the past, the memory is None."""
        rings = []
        for block, ring in zip(self.blocks, memory or [None] * len(self.blocks), strict=True):
            slots, ring = block(slots, ring)
            rings.append(ring)
        return self.norm(slots), None if rings[0] is None else tuple(rings)
