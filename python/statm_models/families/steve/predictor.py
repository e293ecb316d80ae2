"""STEVE's predictor, with or without STATM's attention over the past."""

from typing import Any

from torch import Tensor, nn

from statm_kernels import RingMemory, TimeSpaceAttention
from statm_kernels.toolkit import Linear, ReLUSequential
from statm_models.families.steve.config import STEVEConfig


def feed_forward(dim: int) -> nn.Sequential:
    return ReLUSequential(nn.LayerNorm(dim), Linear(dim, 4 * dim), Linear(4 * dim, dim), relu_after=[1])


class _Block(nn.Module):
    def __init__(self, config: STEVEConfig, first: bool) -> None:
        super().__init__()
        self.first, self.onto_input = first, config.residual == "input"
        self.norm, self.mlp = nn.LayerNorm(config.dim), feed_forward(config.dim)
        self.attention = TimeSpaceAttention(
            config.dim, config.heads, None, config.capacity, config.temporal, bias=False
        )

    def forward(self, x: Tensor, memory: RingMemory | None) -> tuple[Tensor, RingMemory | None]:
        normed = self.norm(x)
        x, (attended, memory) = normed if self.first else x, self.attention(normed, memory)
        attended = x + attended
        return (x if self.onto_input else attended) + self.mlp(attended), memory


class Predictor(nn.Module):
    def __init__(self, config: STEVEConfig) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(_Block(config, number == 0) for number in range(config.predictor_blocks))
        self.norm = nn.LayerNorm(config.dim)

    @property
    def capacity(self) -> int | None:
        return self.blocks[0].attention.capacity

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        for block in self.blocks:
            block.attention.capacity = RingMemory(capacity).capacity

    def forward(self, slots: Tensor, memory: tuple | None = None) -> tuple[Tensor, tuple | None]:
        """Each block remembers its own inputs."""
        rings = []
        for block, ring in zip(self.blocks, memory or [None] * len(self.blocks), strict=True):
            slots, ring = block(slots, ring)
            rings.append(ring)
        return self.norm(slots), None if rings[0] is None else tuple(rings)
