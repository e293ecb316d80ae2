"""Large gradients on a CPU, in memory that earlier ones have left.

The C library hands a large block back to the operating system when it is freed. The next one then has to be paged in
and zeroed, which takes several times as long as the kernel that fills it.
"""

import math
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

# glibc never keeps a block of this size. It keeps a smaller one unless that lies at the end of its heap.
LARGE_BYTES = 32 << 20
# For an op that does so little arithmetic that any paging shows.
SMALL_BYTES = 1 << 20
# What stays idle after a request that no block fits. Several ops with small gradients then keep theirs.
_KEPT_BYTES = 64 << 20
AVAILABLE = hasattr(mmap, "MADV_FREE") and hasattr(mmap, "MADV_HUGEPAGE")

# Blocks whose tensors are gone. Any thread may add one, so it is changed only by single calls.
_idle: list[mmap.mmap] = []


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense tensor whose memory is kept for the next of about its size, once nothing refers to it any more."""
    size = math.prod(shape) * dtype.itemsize
    block = _take(size)
    # The tensor's storage owns this array, so the array's end is that of the last view.
    owner = np.frombuffer(block, np.uint8, count=size)
    weakref.finalize(owner, _release, block).atexit = False
    return torch.from_numpy(owner).view(dtype).as_strided(shape, strides).detach()


def _take(size: int) -> mmap.mmap:
    """An idle block of up to twice that size, or a new one. Most others are then dropped, so that none pile up."""
    others = []
    with suppress(IndexError):
        while not size <= len(block := _idle.pop()) <= 2 * size:
            others.append(block)
        _idle.extend(reversed(others))
        return block
    totals = accumulate(map(len, others))
    _idle.extend(reversed([block for block, total in zip(others, totals, strict=True) if total <= _KEPT_BYTES]))
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise torch.OutOfMemoryError(f"out of memory: a gradient of {size:,} bytes cannot be allocated") from error
    with suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _release(block: mmap.mmap) -> None:
    # The system may take a large block back whenever it is short of memory. If it cannot, the block is not kept.
    with suppress(OSError):
        if len(block) >= LARGE_BYTES:
            block.madvise(mmap.MADV_FREE)
        _idle.append(block)
