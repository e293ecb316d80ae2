"""The arguments of `ragged_attention`, as the backends receive them."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime.checks import expect_probability, expect_shape

LARGE_GROUP = 48  # rows
MAX_LARGE_HEAD_BYTES = 512  # with wider heads, a tile of many rows does not fit in registers


class Inputs(NamedTuple):
    """The tensors of `ragged_attention`, and the seed of its dropout."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_offsets: Tensor
    k_offsets: Tensor
    seed: Tensor | None

    @property
    def has_large_groups(self) -> bool:
        """Whether a GPU gives each group its own tiles. It goes by the average group, so no offset is read."""
        groups = max(len(self.q_offsets) - 1, 1)
        head_bytes = self.q.shape[2] * self.q.element_size()
        return min(len(self.q), len(self.k)) >= LARGE_GROUP * groups and head_bytes <= MAX_LARGE_HEAD_BYTES


class Options(NamedTuple):
    """The other arguments of `ragged_attention`."""

    scale: float | None = None
    dropout_p: float = 0.0

    def scale_for(self, head_dim: int) -> float:
        """What multiplies the logits."""
        return head_dim**-0.5 if self.scale is None else float(self.scale)


def check(inputs: Inputs, options: Options) -> None:
    """Raise if the arguments are wrong. The offsets' values are not read."""
    for name in ("q", "k", "v", "q_offsets", "k_offsets"):
        x = getattr(inputs, name)
        if x is None:
            raise TypeError(f"{name} must be a tensor, got None")
        if name.endswith("offsets") and x.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
        if not name.endswith("offsets") and not x.is_floating_point():
            raise TypeError(f"{name} must be floating-point, got {x.dtype}")
    if isinstance(options.scale, Tensor):
        raise TypeError("scale must be a number, not a tensor; to learn it, multiply the queries by it")
    expect_probability("dropout_p", options.dropout_p)
    q, k, v, q_offsets, k_offsets, seed = inputs
    expect_shape("q", q, "RHE", [None] * 3)
    expect_shape("k", k, "RHE", (None, *q.shape[1:]))
    expect_shape("v", v, "RHE", k.shape)
    expect_shape("q_offsets", q_offsets, "G", [None])
    expect_shape("k_offsets", k_offsets, "G", q_offsets.shape)
    if q.shape[2] == 0 or q_offsets.shape[0] == 0:
        raise ValueError("the width E must be at least 1, and offsets have one entry more than there are groups")
    if options.dropout_p and (seed is None or seed.shape != (2,) or seed.dtype != torch.int64):
        raise ValueError("dropout needs a seed of two int64 words")
