"""What the block's kernels are given. B is the batch, N the slots, D their size, H the heads and E the head_dim."""

from typing import NamedTuple

import torch
from torch import Tensor

# The input projection's outputs, each [H, E], in order: q, k and v for space, then q, k and v for time.
PROJECTIONS = 6


class Weights(NamedTuple):
    """The block's parameters: contiguous, and read where the layers store them. The kernels take them in this order."""

    in_weight: Tensor  # [6 H E, D]
    in_bias: Tensor
    space_weight: Tensor  # [D, H E]
    space_bias: Tensor
    time_weight: Tensor  # [D, H E]
    time_bias: Tensor
    up_weight: Tensor  # [hidden, D]
    up_bias: Tensor
    down_weight: Tensor  # [D, hidden]
    down_bias: Tensor
    space_norm_weight: Tensor  # [D], as are all that follow
    space_norm_bias: Tensor
    mlp_norm_weight: Tensor
    mlp_norm_bias: Tensor
    time_norm_weight: Tensor | None  # None after a single residual
    time_norm_bias: Tensor | None
    memory_norm_weight: Tensor | None  # None unless the norms come first
    memory_norm_bias: Tensor | None


class Problem(NamedTuple):
    """The sizes, variant and dtypes of a call. Kernels are bound to one, and cached by it."""

    batch: int
    slots: int
    dim: int
    heads: int
    head_dim: int
    hidden: int  # units of the MLP
    pre_norm: bool  # the norms come before attention and the MLP, not after the residuals
    single_residual: bool  # time and space share one residual connection
    eps: float  # of every norm
    masked: bool  # there is a slot mask
    device: torch.device
    slot_dtype: torch.dtype
    weight_dtype: torch.dtype
    dtype: torch.dtype  # of the matmuls and the ring
    out_dtype: torch.dtype

    @property
    def qkv_dim(self) -> int:
        """H E, the size of one projection."""
        return self.heads * self.head_dim

    @property
    def frame(self) -> tuple[int, int, int, int]:
        """[B, N, H, E], the shape of one frame's queries, keys or values."""
        return self.batch, self.slots, self.heads, self.head_dim

    def ring(self, length: int) -> tuple[int, ...]:
        """[B, L, N, H, E], the shape of a ring's keys or values."""
        return self.batch, length, self.slots, self.heads, self.head_dim
