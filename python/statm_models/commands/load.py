"""`load`: a model from any checkpoint that we read."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from statm_models.commands.load_weights import load_weights
from statm_models.commands.overrides import Overrides, expect_config_effective, expect_known, unused_in
from statm_models.families.record import Family, PublishedWeights
from statm_models.registry import FAMILIES
from statm_models.storage import flax_file, torch_file
from statm_models.storage.budget import Budget
from statm_models.storage.checkpoint import read_checkpoint
from statm_models.storage.checkpoint_folder import checkpoint_in
from statm_models.storage.config import OWN_MODEL, Config, config_of
from statm_models.storage.published_arrays import Array
from statm_models.storage.state_dicts import expect_fit, has_prefix
from statm_models.util.files import errors_named
from statm_models.util.validation import validated

ModelT = TypeVar("ModelT", bound=nn.Module)

# From `_warn_of_guesses` up to the caller of `load`.
_CALLERS_STACK_LEVEL = 6


def load(path: str | os.PathLike[str], **overrides: object) -> Any:
    """A model on the CPU, in evaluation mode. Its class depends on the file. No code in the file is run.

    Args:
        path: one of our checkpoints, a file of the papers' authors, or a run's folder, of which the newest is taken.
        overrides: settings that no weight depends on, such as `capacity` or `iterations`.
    """
    return load_model(path, overrides)


def load_model(path: str | os.PathLike[str], overrides: Overrides | None = None) -> nn.Module:
    """As `load`, with the overrides as the commands take them."""
    overrides = {name: os.fspath(x) if isinstance(x, os.PathLike) else x for name, x in (overrides or {}).items()}
    file = checkpoint_in(Path(path))
    with file.open("rb") as opened:
        start = opened.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file}: is a Git LFS pointer and not the checkpoint; run git lfs pull")
    # A safetensors file has its JSON header after 8 bytes that give its length.
    if start[8:9] == b"{" or file.suffix == ".safetensors":
        return _from_checkpoint(file, overrides)
    if torch_file.is_torch_file(start):
        return _from_torch(file, overrides)
    if flax_file.is_flax_file(start) or file.suffix == ".flax":
        return _from_flax(file, overrides)
    raise ValueError(f"{file}: is not a checkpoint; we read our .safetensors files and the papers' authors' files")


def load_kind(path: str | os.PathLike[str], kind: type[ModelT], overrides: Overrides | None = None) -> ModelT:
    """As `load_model`, for a file that must hold a model of that class."""
    return expect_kind(path, load_model(path, overrides), kind)


def expect_kind(path: str | os.PathLike[str], model: nn.Module, kind: type[ModelT]) -> ModelT:
    """The `model` that was loaded from `path`, which must be of that class."""
    if not isinstance(model, kind):
        raise ValueError(f"{path}: is a checkpoint of another model: {type(model).__name__}, and not {kind.__name__}")
    return model


def _from_checkpoint(file: Path, overrides: Overrides) -> nn.Module:
    checkpoint = read_checkpoint(file)
    header = checkpoint.header
    if header.family == OWN_MODEL:
        raise ValueError(
            f"{file}: holds the weights of a model that your own code built; build it again, and call "
            "model.load_state_dict(safetensors.torch.load_file(...)) with the run's model.safetensors"
        )
    if header.family not in FAMILIES:
        cause = f"it holds a model of the unknown family {header.family!r:.1000}"
        raise ValueError(f"{file}: not a readable checkpoint ({cause})")
    family = FAMILIES[header.family]
    with errors_named(file):
        expect_known("this model", [*header.config, *overrides], family.config)
        model = _build(file, family, {**header.config, **overrides})
        expect_fit(model, checkpoint.weights)
        config = config_of(model)
        trained = validated(family.config, header.config)
        expect_config_effective(config, trained, overrides)
        if hasattr(config, "expect_weights_fit"):
            config.expect_weights_fit(trained)
        model.load_state_dict(checkpoint.weights)
    return model.eval()


def _from_torch(file: Path, overrides: Overrides) -> nn.Module:
    weights = torch_file.read_torch(file)
    frozen_models = [frozen for family in FAMILIES.values() for frozen in family.frozen_models]
    for frozen in frozen_models:
        if has_prefix(weights, frozen.prefix):
            if overrides:
                raise ValueError(f"{file}: holds the {frozen.title}, which has no setting {next(iter(overrides))!r}")
            with errors_named(file):
                return frozen.build(weights)
    candidates = _published_as("torch")
    for family, published in candidates:
        if has_prefix(weights, published.prefix):
            return _from_published(file, family, published, weights, overrides)
    titles = [published.title for _, published in candidates] + [frozen.title for frozen in frozen_models]
    raise ValueError(
        f"{file}: holds no model that we know; we read the published {', '.join(titles[:-1])} and {titles[-1]}. "
        "A state dict of one of our own models goes into create() by load_state_dict"
    )


def _from_flax(file: Path, overrides: Overrides) -> nn.Module:
    arrays = flax_file.read_flax(file)
    for family, published in _published_as("flax"):
        if has_prefix(arrays, published.prefix):
            return _from_published(file, family, published, arrays, overrides)
    raise ValueError(f"{file}: holds no model that we know")


def _published_as(file_format: str) -> list[tuple[Family, PublishedWeights]]:
    return [
        (family, family.published)
        for family in FAMILIES.values()
        if family.published is not None and family.published.file_format == file_format
    ]


def _from_published(
    file: Path, family: Family, published: PublishedWeights, arrays: Mapping[str, Array], overrides: Overrides
) -> nn.Module:
    with errors_named(file):
        implied = published.implied_config(arrays)
        expect_known("this model", overrides, family.config)
        model = _build(file, family, {**asdict(implied), **overrides})
        load_weights(model, arrays)
        expect_config_effective(config_of(model), implied, overrides)
        if published.expect_trained is not None:
            published.expect_trained(model, arrays)
    _warn_of_guesses(file, config_of(model), published.unrecorded(implied), overrides)
    return model.eval()


def _build(file: Path, family: Family, config: Mapping[str, object]) -> nn.Module:
    """A model to fill with the file's weights. The caller's random stream is left as it was."""
    with torch.random.fork_rng([]), Budget(file.stat().st_size):
        return family.model(validated(family.config, config))


def _warn_of_guesses(file: Path, config: Config, guessed: Iterable[str], overrides: Overrides) -> None:
    settled = overrides.keys() | unused_in(config).keys()
    if values := [f"{name}={getattr(config, name)}" for name in guessed if name not in settled]:
        message = f"does not record every setting; using {', '.join(values)}. Set these as they were in training"
        warnings.warn(f"{file}: {message}", stacklevel=_CALLERS_STACK_LEVEL)
