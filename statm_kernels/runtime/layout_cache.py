"""Remembers what was worked out for tensors of one layout. Checks and dispatch cost more than a small kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from statm_kernels.runtime import backend

Tensors = Sequence[Tensor | None]
# An unlimited memory brings a new shape with every frame, so the cache has to forget.
_MAX_ENTRIES = 4096
_RECENT = 4
# What a guard sees in place of None. It takes no tensor twice, so each position has its own.
_ABSENT = [torch.empty(0, dtype=torch.uint8, device="meta") for _ in range(32)]


class LayoutCache:
    def __init__(self) -> None:
        self._entries: dict[tuple, Any] = {}
        self._recent: dict[tuple, tuple] = {}

    def get(self, tensors: Tensors, options: tuple, make: Callable[[Any, Any], Any]) -> Any:
        """`make(tensors, options)` for the first call like this one; None unless it is eager, on plain tensors.

        Calls are alike if shapes, strides, dtypes, devices, options, backend, autocast and grad mode are.
        """
        autocast = torch._C._is_any_autocast_enabled() and (autocast_dtype("cpu"), autocast_dtype("cuda"))
        mode = (options, backend.requested, torch.is_grad_enabled(), forward_ad._current_level, autocast)
        filled = [absent if x is None else x for x, absent in zip(tensors, _ABSENT)]  # noqa: B905
        # A guard compares all that in C++, and also the types and the dispatch modes.
        for matches, entry in self._recent.get(mode, ()):
            if matches(*filled):
                return entry
        intercepted = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state() or is_transformed()
        if intercepted or any(type(x) not in (Tensor, torch.nn.Parameter) for x in filled):
            return None
        if len(self._entries) >= _MAX_ENTRIES:
            self._entries, self._recent = {}, {}
        key = (
            mode,
            *[x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, type(x)) for x in tensors],
        )
        found = self._entries.get(key)
        if found is None:
            guard = TensorGuards(*filled, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            found = self._entries[key] = guard.check, make(tensors, options)
        recent = self._recent.get(mode, ())
        if not recent or recent[0] is not found:
            self._recent[mode] = (found, *recent[: _RECENT - 1])
        return found[1]


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def autocast_dtype(device_type: str) -> torch.dtype | None:
    enabled = device_type in ("cpu", "cuda", "mps", "xpu") and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None
