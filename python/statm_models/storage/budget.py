"""Bounds the model that is built for a file, whose config may claim any size.

Building it on the meta device first would import torch's compiler, which takes a second.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
# So that a small model with a wrong override still gets the name of the weight that does not fit.
_SLACK = 1 << 22
_counting = ContextVar("counting", default=True)


class Budget(TorchFunctionMode):
    """Within it, the tensors that are made may have one element in all for each byte of the file."""

    def __init__(self, file_bytes: int) -> None:
        super().__init__()
        self._left = file_bytes + _SLACK

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in _FACTORIES and args and _counting.get():
            self._left -= math.prod(args if isinstance(args[0], int) else args[0])
            if self._left < 0:
                raise ValueError("its sizes are of a model far larger than the file")
        return func(*args, **kwargs or {})


@contextmanager
def outside_budget() -> Iterator[None]:
    """For a part whose weights come from another file, as a backbone's do."""
    token = _counting.set(False)
    try:
        yield
    finally:
        _counting.reset(token)
