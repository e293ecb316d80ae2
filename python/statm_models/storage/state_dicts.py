"""Checking a state dict's names and shapes against a module."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import count

from torch import Tensor, nn

StateDict = Mapping[str, Tensor]


def without_wrapper_prefix(name: str) -> str:
    """A state dict's key without the prefixes that `DataParallel` and `torch.compile` add."""
    return re.sub(r"^((module|_orig_mod)\.)+", "", name)


def count_layers(weights: StateDict, pattern: str) -> int:
    """How many keys are `pattern`, such as "layers.{}.weight", with consecutive numbers from 0."""
    return next(number for number in count() if pattern.format(number) not in weights)


def has_prefix(names: Iterable[str], prefix: str) -> bool:
    """Whether any of the names starts with `prefix`."""
    return any(name.startswith(prefix) for name in names)


def expect_fit(model: nn.Module, weights: StateDict) -> None:
    """Raise unless `weights` has exactly the names and shapes of the model's state dict."""
    expected = model.state_dict()
    expect_names(model, missing=expected.keys() - weights.keys(), unexpected=weights.keys() - expected.keys())
    for name, tensor in weights.items():
        if tensor.shape != expected[name].shape:
            raise ValueError(f"{name} must have shape {list(expected[name].shape)}, got {list(tensor.shape)}")


def expect_names(module: nn.Module, missing: Collection[str], unexpected: Collection[str]) -> None:
    """Raise if any of the module's weights are missing or unexpected, and name a few of each."""
    mismatches = {"missing": missing, "unexpected": unexpected}
    causes = [f"{len(names)} {kind} ({first_few(names)})" for kind, names in mismatches.items() if names]
    if causes:
        raise ValueError(f"the weights do not fit this {type(module).__name__}: {'; '.join(causes)}")


def first_few(names: Iterable[str]) -> str:
    """The first three names in alphabetical order, for an error message."""
    ordered = sorted(map(str, names))
    return ", ".join(ordered if len(ordered) <= 3 else [*ordered[:3], "..."])
