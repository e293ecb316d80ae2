"""The query, key and value projections: two affine maps in a row, or both folded into one."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear, linear


def select_rows(x: Tensor, index: Tensor | None) -> Tensor:
    """`x[index]`, or all of `x` for None."""
    return x if index is None else x.index_select(0, index)


class Affine(NamedTuple):
    """The arguments of one `linear`."""

    weight: Tensor
    bias: Tensor


class Maps(NamedTuple):
    """A projection's weights: second(first(x) + codes[position]); or, once folded, second(x) + codes[position]."""

    first: Affine | None
    # The second map's.
    weight: Tensor
    bias: Tensor
    codes: Tensor | None

    def apply_first(self, x: Tensor) -> Tensor:
        """The first map of `x`, or `x` itself if there is none."""
        return x if self.first is None else linear(x, self.first.weight, self.first.bias)

    def __call__(self, x: Tensor, index: Tensor | None, positions: Tensor | None) -> Tensor:
        if self.codes is None or positions is None:
            return select_rows(linear(self.apply_first(x), self.weight, self.bias), index)
        if self.first is None:
            return select_rows(linear(x, self.weight, self.bias), index) + select_rows(self.codes, positions)
        # The map is linear, so rows and codes go through it once each, in one matmul, and are added afterwards.
        projected = linear(torch.cat([self.apply_first(x), self.codes]), self.weight)
        rows, codes = projected.split([len(x), len(self.codes)])
        return select_rows(rows, index) + select_rows(codes + self.bias, positions)


class Projection(nn.Module):
    """Two affine maps in a row, with the position added between them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        first = Linear(dim, dim)
        self.first_weight = first.weight
        self.first_bias = first.bias
        bound = (1.5 / dim) ** 0.5  # that of `nn.MultiheadAttention`'s packed weight
        self.weight = nn.Parameter(torch.empty(dim, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(dim))

    def maps(self, codes: Tensor | None) -> Maps:
        """Its weights, with the stack's position embedding `codes`, [window, dim]."""
        return Maps(Affine(self.first_weight, self.first_bias), self.weight, self.bias, codes)

    def forward(
        self, x: Tensor, index: Tensor | None = None, codes: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Project the tokens x[index]. Each row of x is projected once, however many tokens copy it.

        Args:
            x: [rows, dim].
            index: [tokens], each token's row; None if each row is one token.
            codes: [window, dim], the position embedding.
            positions: [tokens], into `codes`; None adds no position.
        """
        return self.maps(codes)(x, index, positions)


class FoldedProjection(nn.Module):
    """A `Projection` and its stack's position embedding as one affine map. It is called alike, and has its own codes.

    Its weights have other names than a `Projection`'s, so that neither loads the other's state dict.
    """

    def __init__(self, projection: Projection, codes: Tensor | None) -> None:
        super().__init__()
        weight = projection.weight
        self.folded_weight = nn.Parameter(linear(weight, projection.first_weight.T.contiguous()))
        self.folded_bias = nn.Parameter(linear(projection.first_bias, weight, projection.bias))
        self.folded_codes = None if codes is None else nn.Parameter(linear(codes, weight))

    def maps(self, codes: Tensor | None) -> Maps:
        """Its weights. It ignores `codes`, as its own are folded in."""
        return Maps(None, self.folded_weight, self.folded_bias, self.folded_codes)

    def forward(
        self, x: Tensor, index: Tensor | None = None, codes: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """As `Projection.forward`."""
        return self.maps(codes)(x, index, positions)
