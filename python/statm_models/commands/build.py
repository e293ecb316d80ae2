"""Builds the model that a file describes, and checks that the file's weights fit it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from statm_models.commands.load_weights import expect_names
from statm_models.presets import expect_effective, expect_known, unused_in
from statm_models.registry import Family
from statm_models.storage.budget import Budget
from statm_models.util.files import errors_named
from statm_models.util.validation import validated


def build_trained(
    file: Path, family: Family, config: Mapping[str, Any], overrides: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> nn.Module:
    with errors_named(file):
        expect_known("this model", [*config, *overrides], family.config)
        model = build_unfilled(file, family, {**config, **overrides})
        expect_fit(model, weights)
        expect_overrides_apply(model.config, validated(family.config, config), overrides)
    model.load_state_dict(weights)
    return model.eval()


def build_unfilled(file: Path, family: Family, config: Mapping[str, Any]) -> nn.Module:
    with torch.random.fork_rng([]), Budget(file.stat().st_size):
        return family.model(validated(family.config, config))


def expect_overrides_apply(config: object, trained: object, overrides: Iterable[str]) -> None:
    """`config` is `trained` with the named overrides. Each must take effect, and leave the weights their meaning."""
    expect_effective(unused_in(config), overrides, vars(config), vars(trained))
    if hasattr(config, "expect_weights_fit"):
        config.expect_weights_fit(trained)


def expect_fit(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    expected = model.state_dict()
    expect_names(model, expected.keys() - weights.keys(), weights.keys() - expected.keys())
    for name, x in weights.items():
        if x.shape != expected[name].shape:
            raise ValueError(f"{name} must have shape {list(expected[name].shape)}, got {list(x.shape)}")
