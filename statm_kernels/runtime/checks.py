"""Argument checks whose messages name the argument, what was expected and what came."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn


def expect_shape(name: str, x: Tensor, axes: str, sizes: Sequence[int | None]) -> None:
    """Raise unless `x` has these `sizes`. `axes` has a letter for each axis, and a size of None accepts any."""
    if x.ndim != len(axes) or any(size is not None and size != got for size, got in zip(sizes, x.shape, strict=True)):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(x.shape)}")


def expect_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise unless `value`, the argument `name`, is one of `choices`."""
    if value not in choices:
        listed = f"{choices[0]} to {choices[-1]}" if isinstance(choices, range) else ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, got {value!r}")


def expect_positive(**sizes: int) -> None:
    """Raise unless each keyword's value is a positive integer."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def expect_probability(name: str, p: float) -> None:
    """Raise unless `p`, the argument `name`, lies between 0 and 1."""
    if not 0 <= p <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {p}")


def expect_run(run: object) -> None:
    """Raise unless `run` is a function. A module is callable too, but would be given no inputs."""
    if not callable(run) or isinstance(run, nn.Module):
        raise TypeError(f"run must be a function of no arguments, as in lambda: model(x); got {type(run).__name__}")


def expect_mask(name: str, mask: Tensor, axes: str, masked: Tensor) -> None:
    """Raise unless `mask` is boolean, and covers the leading `axes` of `masked` on its device."""
    expect_shape(name, mask, axes, masked.shape[: len(axes)])
    if mask.dtype != torch.bool:
        raise TypeError(f"{name} must be torch.bool, got {mask.dtype}")
    if mask.device != masked.device:
        raise ValueError(f"{name} must be on {masked.device}, got {mask.device}")
