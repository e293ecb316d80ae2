"""The two predictors without a memory. Each takes a `capacity` only so that it can be read and set as a block's."""

import math

from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Linear, ReLUSequential


class SlotTransformer(nn.Module):
    """The authors' predictor: one pre-norm transformer block over a frame's slots."""

    def __init__(self, dim: int, heads: int, mlp_dim: int, capacity: int | None) -> None:
        super().__init__()
        self.heads = heads
        self.capacity = capacity
        # The published weights were trained with logits multiplied by this root, where most attention divides.
        self.scale = math.sqrt(dim // heads)
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = Linear(dim, 3 * dim)
        self.output = Linear(dim, dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.mlp = ReLUSequential(Linear(dim, mlp_dim), Linear(mlp_dim, dim), relu_after=[0])
        for weight in (*self.qkv.weight.detach().chunk(3), self.output.weight):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.output.bias)

    def forward(self, slots: Tensor, memory: None = None) -> tuple[Tensor, None]:
        qkv = self.qkv(self.attention_norm(slots)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, scale=self.scale)
        slots = slots + self.output(attended.transpose(1, 2).flatten(2))
        return slots + self.mlp(self.mlp_norm(slots)), None


class NoPredictor(nn.Module):
    """The next frame starts from this frame's slots."""

    def __init__(self, capacity: int | None) -> None:
        super().__init__()
        self.capacity = capacity

    def forward(self, slots: Tensor, memory: None = None) -> tuple[Tensor, None]:
        return slots, None
