"""The tensors that kernels write: their description, and their allocation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime.compat import empty_strided_cpu as _empty_strided_cpu
from statm_kernels.runtime.compat import empty_strided_cuda as _empty_strided_cuda


class Buffer(NamedTuple):
    """A dense tensor that is yet to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        """A function that gives a new tensor at each call. A CUDA `device` must be the current one by then."""
        shape = tuple(self.shape)
        strides = torch.empty(shape, device="meta", memory_format=self.memory_format).stride()
        empty = _empty_strided_cuda if device.type == "cuda" else _empty_strided_cpu
        return partial(empty, shape, strides, self.dtype)
