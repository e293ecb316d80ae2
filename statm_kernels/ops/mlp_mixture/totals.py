"""The gradients of a call, to which each chunk adds its share."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Total:
    """The gradient of the tensor `like`. It starts as its first share, so a call of one chunk adds nothing up.

    Attributes:
        wanted: if False, no share needs to be computed.
        value: None until the first share.
    """

    def __init__(self, like: Tensor, wanted: bool, has_many_shares: bool) -> None:
        self.wanted = wanted
        self.value: Tensor | None = None
        self._like = like
        self._dtype = torch.promote_types(like.dtype, torch.float32) if has_many_shares else like.dtype

    def add(self, share: Tensor, rows: slice = slice(None)) -> None:
        """Add to these rows of the first axis. `share` may become the total itself."""
        if self.value is None and share.shape == self._like.shape:
            self.value = share.to(self._dtype)
        else:
            self.result()[rows].add_(share)

    def add_sum(self, x: Tensor, dims: tuple[int, ...], rows: slice = slice(None)) -> None:
        """Add the sum of `x` over `dims`, if this gradient is wanted."""
        if not self.wanted:
            return
        is_partial = len(range(len(self._like))[rows]) < len(self._like)
        if self.value is None and is_partial and x.dtype == self._dtype:  # one launch less than adding to zeros
            torch.sum(x, dims, out=self.result()[rows])
        else:
            self.add(x.sum(dims), rows)

    def result(self) -> Tensor:
        """The sum of the shares so far."""
        if self.value is None:
            self.value = self._like.new_zeros(self._like.shape, dtype=self._dtype)
        return self.value


class Totals:
    """A `Total` for each tensor of `Folded.flatten()`, under the names that they have there."""

    def __init__(self, tensors: Sequence[Tensor], wanted: Sequence[bool], chunk_count: int) -> None:
        self._all = [Total(x, is_wanted, chunk_count > 1) for x, is_wanted in zip(tensors, wanted, strict=True)]
        self.slot_terms, self.position_terms, self.logit_weight, self.output_weight, self.last_bias = self._all[:5]
        self.hidden_weights = self._all[5::2]
        self.hidden_biases = self._all[6::2]

    def results(self) -> list[Tensor | None]:
        """The gradients that are wanted, and None for each of the others."""
        return [total.result() if total.wanted else None for total in self._all]
