"""Sees a module write to a tensor before it does, so that postponed ops can read the tensor first."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)


class WriteWatcher(TorchFunctionMode):
    """Within it, `before_write` is given the tensors that an op is about to change."""

    def __init__(self, before_write: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (targets := written_tensors(func, args, kwargs)):
            self._before_write(targets)
        return func(*args, **kwargs)


def written_tensors(func: Callable, args: tuple, kwargs: dict) -> list[Tensor]:
    """The arguments that this call changes in place, by torch's naming rules."""
    name = getattr(func, "__name__", "")
    if (name.endswith("_") and not name.endswith("__")) or name in _WRITING_OPERATORS or kwargs.get("inplace"):
        targets = args[0] if args else list(kwargs.values())  # `nn.init` passes its tensor by keyword
    elif (targets := kwargs.get("out")) is None:
        return []
    return [x for x in (targets if isinstance(targets, list | tuple) else [targets]) if isinstance(x, Tensor)]


def address(x: Tensor) -> int | None:
    """Of the storage, which a tensor shares with its views and its `data`. None for a sparse tensor."""
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else None
