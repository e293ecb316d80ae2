"""Allocation for kernels' outputs, at a third of the cost of `torch.empty`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]


class Buffer(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        """Gives a new contiguous tensor at each call. A CUDA `device` must be the current one by then."""
        shape = tuple(self.shape)
        empty = _empty_strided_cuda if device.type == "cuda" else _empty_strided_cpu
        return partial(empty, shape, torch.empty(shape, device="meta").stride(), self.dtype)
