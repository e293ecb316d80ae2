"""Finds and replaces items in an op's nested arguments."""

from collections.abc import Callable
from typing import Any

import torch

_CONTAINERS = (tuple, list, dict)


def mapped(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """A container like `value`, with `function` applied to each `kind` in it and in the containers in it."""
    if isinstance(value, dict):
        return dict(zip(value, mapped(function, kind, list(value.values())), strict=True)) if value else {}
    items = list(value)
    for index, x in enumerate(items):
        if isinstance(x, kind):
            items[index] = function(x)
        elif isinstance(x, _CONTAINERS) and not isinstance(x, torch.Size):
            items[index] = mapped(function, kind, x)
    return items if isinstance(value, list) else tuple(items)


def found(kind: Any, value: Any) -> list[Any]:
    """Each `kind` that `mapped` would visit, in its order."""
    items = []
    for x in value.values() if isinstance(value, dict) else value:
        if isinstance(x, kind):
            items.append(x)
        elif isinstance(x, _CONTAINERS):
            items += found(kind, x)
    return items
