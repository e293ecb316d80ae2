"""The tensors that kernels write: their description, and their allocation."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime import compat, recycled_memory
from statm_kernels.runtime.compat import empty_strided_cpu as _empty_strided_cpu
from statm_kernels.runtime.compat import empty_strided_cuda as _empty_strided_cuda


class Buffer(NamedTuple):
    """A dense tensor that is yet to be allocated."""

    shape: Sequence[int]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format

    def allocator(self, device: torch.device, min_recycled_bytes: float = math.inf) -> Callable[[], Tensor]:
        """A function that gives a new tensor at each call. A CUDA `device` must be the current one by then.

        Args:
            min_recycled_bytes: from this size on, a CPU tensor reuses an earlier one's memory. It cannot be resized.
        """
        shape = tuple(self.shape)
        strides = torch.empty(shape, device="meta", memory_format=self.memory_format).stride()
        empty = _empty_strided_cuda if device.type == "cuda" else _empty_strided_cpu
        is_large = math.prod(shape) * self.dtype.itemsize >= min_recycled_bytes
        if is_large and device.type == "cpu" and recycled_memory.AVAILABLE:
            empty = _empty_recycled
        return partial(empty, shape, strides, self.dtype)


def _empty_recycled(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Tensor:
    # The profiler sees only what torch allocates.
    empty = _empty_strided_cpu if compat.is_profiling() else recycled_memory.empty
    return empty(shape, strides, dtype)
