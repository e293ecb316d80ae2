"""Tells whether tensors may have been written to, without reading them.

Version counters miss fused optimisers and writes to `.data`. A storage that is marked copy-on-write loses the mark
when anything asks to write to it, and as nothing shares the storage, that copies nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


class WriteWatch:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = _storages(tensors)
        for x in tensors:
            torch._lazy_clone(x.detach())

    def unchanged(self, tensors: Sequence[Tensor]) -> bool:
        return _storages(tensors) == self._storages and all(map(torch._C._is_cow_tensor, tensors))  # type: ignore[attr-defined]


def can_watch(tensors: Sequence[Tensor]) -> bool:
    """Not memory that torch does not own alone, such as a file's or another process's."""
    return all(
        type(x) is torch.nn.Parameter
        and (x.is_cuda or (x.is_cpu and not x.is_shared()))
        and x.untyped_storage().resizable()
        for x in tensors
    )


def _storages(tensors: Sequence[Tensor]) -> list[int]:
    return [x.untyped_storage()._cdata for x in tensors]
