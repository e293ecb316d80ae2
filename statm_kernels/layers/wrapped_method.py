"""Runs code around a method of one module. Unlike a hook, it also sees `module.forward(x)` and other methods."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn

from statm_kernels.runtime import compat


class WrappedMethod:
    """Stands in the module's `__dict__`, so the module keeps its class, and its copies and pickles keep the wrapper.

    A call becomes `around(method, *args, **kwargs)`.
    """

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self.module = module
        self.name = name
        self.around = around
        self.inner: Callable[..., Any] | None = vars(module).get(name)  # an earlier wrapper, ours or not

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self._method(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """torch.export names its inputs by it."""
        return inspect.signature(self._method())

    @property
    def __code__(self) -> CodeType:
        """torch.export quotes its place in messages."""
        return WrappedMethod.__call__.__code__

    def _method(self) -> Callable[..., Any]:
        if self.inner is not None:
            return self.inner
        # Looked up at each call, since `accelerate` may change the module's class.
        return getattr(type(self.module), self.name).__get__(self.module)


def wrap_method(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """Put `around` around the method `name` of `module`, unless it is there already."""
    wrapper = vars(module).get(name)
    while isinstance(wrapper, WrappedMethod):
        if wrapper.around == around:
            return
        wrapper = wrapper.inner
    if not any(isinstance(x, WrappedMethod) for x in vars(module).values()):
        module.register_forward_pre_hook(_refuse_replica)
    setattr(module, name, WrappedMethod(module, name, around))


def runs_class_method(module: nn.Module, name: str) -> bool:
    """Whether a call of this method reaches that of the module's class: nothing but our wrappers is in its place."""
    method = vars(module).get(name)
    while isinstance(method, WrappedMethod):
        method = method.inner
    return method is None


def _refuse_replica(module: nn.Module, args: tuple) -> None:
    """A replica shares the wrapper, which would run the original module on the original's device."""
    if compat.is_replica(module):
        raise RuntimeError("DataParallel cannot run a model that keeps a memory; use DistributedDataParallel")
