"""What the block's kernels are given."""

from typing import NamedTuple

import torch
from torch import Tensor


class Weights(NamedTuple):
    """Contiguous, and read where the layers store them."""

    in_weight: Tensor
    in_bias: Tensor
    space_weight: Tensor
    space_bias: Tensor
    time_weight: Tensor
    time_bias: Tensor
    up_weight: Tensor
    up_bias: Tensor
    down_weight: Tensor
    down_bias: Tensor
    space_gain: Tensor
    space_shift: Tensor
    mlp_gain: Tensor
    mlp_shift: Tensor
    # Absent from some variants.
    time_gain: Tensor | None
    time_shift: Tensor | None
    memory_gain: Tensor | None
    memory_shift: Tensor | None


class Problem(NamedTuple):
    batch: int
    slots: int
    dim: int
    heads: int
    width: int
    hidden: int
    pre_norm: bool
    single_residual: bool
    eps: float
    masked: bool
    device: torch.device
    slot_dtype: torch.dtype
    weight_dtype: torch.dtype
    dtype: torch.dtype  # of the matrix products and the ring
    out_dtype: torch.dtype

    @property
    def frame(self) -> tuple[int, int, int, int]:
        return self.batch, self.slots, self.heads, self.width

    def ring(self, length: int) -> tuple[int, ...]:
        return self.batch, length, self.slots, self.heads, self.width
