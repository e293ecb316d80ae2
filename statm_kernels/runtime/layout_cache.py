"""Remembers what was worked out for tensors of one layout. Checks and dispatch cost more than a small kernel."""

from collections.abc import Callable, Hashable, Sequence
from itertools import cycle
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from statm_kernels.runtime import backend, compat, tuning

Tensors = Sequence[Tensor | None]
Value = TypeVar("Value")

# An unlimited memory brings a new shape with every frame, so the cache has to forget.
_MAX_ENTRIES = 4096
# So many guards are tried before the slower look-up by key.
_RECENT = 4
_PLAIN_TYPES = (Tensor, nn.Parameter, type(None))
# What a guard sees in place of None. It matches no call that has a tensor twice, so positions get different ones.
_ABSENT = [torch.empty(0, dtype=torch.uint8, device="meta") for _ in range(127)]


class _Entry(NamedTuple):
    matches: Callable[..., bool]
    value: Any


class LayoutCache(Generic[Value]):
    """A value for each kind of call.

    Calls are alike if their shapes, strides, dtypes, devices, options, backend, autocast, TF32 and grad mode are.
    """

    def __init__(self) -> None:
        self.clear()
        tuning.on_change(self.clear)

    def clear(self) -> None:
        """Forget every call."""
        self._entries: dict[Hashable, _Entry] = {}
        self._recent: dict[Hashable, tuple[_Entry, ...]] = {}

    def get(
        self, tensors: Tensors, options: Hashable, make: Callable[..., Value], below_dispatcher: bool = False
    ) -> Value | None:
        """What `make(tensors, options)` gave for the first call like this one.

        It is None for a call that must go through torch's dispatcher: on a tensor subclass, or under a tracer, a
        dispatch mode or a transform. The kernel of a registered op, which has come through, sets `below_dispatcher`.
        """
        if not (compat.PRIVATE_API or below_dispatcher):
            return None
        autocast = compat.any_autocast_enabled() and (autocast_dtype("cpu"), autocast_dtype("cuda"))
        tf32 = compat.matmul_uses_tf32()
        mode = (options, backend.requested, torch.is_grad_enabled(), compat.in_forward_ad(), autocast, tf32)
        guarded = [absent if x is None else x for x, absent in zip(tensors, cycle(_ABSENT))]
        recent = self._recent.get(mode, ())
        # A guard compares the layouts in C++, and also the types and the dispatch modes.
        for matches, value in recent:
            if matches(*guarded):
                return value

        if not below_dispatcher and not (compat.may_skip_dispatcher() and _are_plain(tensors)):
            return None
        key = (mode, *map(_layout, tensors))
        entry = self._entries.get(key)
        if entry is None:
            entry = _Entry(compat.layout_guard(guarded), make(tensors, options))
            if len(self._entries) >= _MAX_ENTRIES:
                self.clear()
            self._entries[key] = entry
        if not recent or recent[0] is not entry:
            self._recent[mode] = (entry, *recent[: _RECENT - 1])
        return entry.value


def _are_plain(tensors: Tensors) -> bool:
    return all(type(x) in _PLAIN_TYPES for x in tensors)


def _layout(x: Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x))


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast casts to on this type of device, or None if it is off."""
    enabled = device_type in compat.AUTOCAST_DEVICE_TYPES and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None
