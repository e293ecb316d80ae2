"""Runs code around a method of one module. Unlike a hook, it also sees `module.forward(x)` and other methods."""

from collections.abc import Callable
from functools import partial
from types import CodeType, MethodType
from typing import Any

from torch import nn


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
        # Not a bound method: after a graph break, torch.compile would look that up on the module, and find this again.
        method = partial(self._class_method(), self.module) if self.inner is None else self.inner
        return self.around(method, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For code that reads a method's signature, as torch.export and Lightning do."""
        return MethodType(self._class_method(), self.module) if self.inner is None else self.inner

    @property
    def __code__(self) -> CodeType:
        """torch.export quotes its place in messages."""
        return WrappedMethod.__call__.__code__

    def _class_method(self) -> Callable[..., Any]:
        """Looked up at each call, since `accelerate` may change the module's class."""
        return getattr(type(self.module), self.name)


def has_method(module: nn.Module, name: str) -> bool:
    """Whether `name` is a method of this very module, and not a static one, a submodule or a submodule's."""
    method = getattr(module, name, None)
    return callable(method) and (name in vars(module) or getattr(method, "__self__", None) is module)


def wrap_method(module: nn.Module, name: str, around: Callable[..., Any]) -> bool:
    """Put `around` around the method `name` of `module`. Returns False if it was there already."""
    wrapper = vars(module).get(name)
    while isinstance(wrapper, WrappedMethod):
        if wrapper.around == around:
            return False
        wrapper = wrapper.inner
    setattr(module, name, WrappedMethod(module, name, around))
    return True


def runs_class_method(module: nn.Module, name: str) -> bool:
    """Whether a call of this method reaches that of the module's class: nothing but our wrappers is in its place."""
    method = vars(module).get(name)
    while isinstance(method, WrappedMethod):
        method = method.inner
    return method is None
