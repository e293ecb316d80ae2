"""The query, key and value projections: two affine maps in a row, or their product."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import linear


def taken(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(0, index)


class Maps(NamedTuple):
    """second(first(x) + codes[position]); or, with no first map, second(x) + codes[position]."""

    first: tuple[Tensor, Tensor] | None
    weight: Tensor
    bias: Tensor
    codes: Tensor | None

    def inner(self, x: Tensor) -> Tensor:
        return x if self.first is None else linear(x, *self.first)

    def __call__(self, x: Tensor, index: Tensor | None, positions: Tensor | None) -> Tensor:
        if self.codes is None or positions is None:
            return taken(linear(self.inner(x), self.weight, self.bias), index)
        if self.first is None:
            return taken(linear(x, self.weight, self.bias), index) + taken(self.codes, positions)
        rows, codes = linear(torch.cat([self.inner(x), self.codes]), self.weight).split([len(x), len(self.codes)])
        return taken(rows, index) + taken(codes + self.bias, positions)


class Projection(nn.Module):
    """Two affine maps in a row, with the position added between them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        first = nn.Linear(dim, dim)
        self.first_weight = first.weight
        self.first_bias = first.bias
        bound = (1.5 / dim) ** 0.5  # that of `nn.MultiheadAttention`'s packed weight
        self.weight = nn.Parameter(torch.empty(dim, dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(dim))

    def maps(self, codes: Tensor | None) -> Maps:
        return Maps((self.first_weight, self.first_bias), self.weight, self.bias, codes)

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
        return Maps(None, self.folded_weight, self.folded_bias, self.folded_codes)

    def forward(
        self, x: Tensor, index: Tensor | None = None, codes: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        return self.maps(codes)(x, index, positions)
