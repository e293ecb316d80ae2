"""`load`: a model from any checkpoint that we read."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from statm_models.commands import torch_configs
from statm_models.commands.build import build_trained, build_unfilled, expect_fit
from statm_models.commands.load_weights import load_weights
from statm_models.families.stket import published_weights as stket_layout
from statm_models.families.stket.model import STKET
from statm_models.presets import expect_effective, expect_known, unused_in
from statm_models.registry import FAMILIES, family_of
from statm_models.storage import flax_file, torch_file
from statm_models.storage.checkpoint import read_checkpoint
from statm_models.util.files import errors_named, existing

RESULT_NAME = "model.safetensors"
_DETECTOR_PREFIX = "RCNN_"
# By how some name in its state dict starts: the config that a published model implies, and what that has to guess.
_TORCH_MODELS = {
    "subj_fc.": (stket_layout.implied_config, ("spatial_knowledge", "temporal_knowledge", "contact_threshold")),
    "steve_encoder.": (torch_configs.steve_config, ("slots", "iterations", "heads", "decoder_heads")),
    "init_latents": (torch_configs.extractor_config, ("iterations",)),
    "rollouter.": (torch_configs.dynamics_config, ("heads", "stride", "size")),
    "transformer_model.": (torch_configs.aloe_config, ("frames", "stride", "question_words", "choice_words")),
}


def load(path: str | os.PathLike[str], **overrides: Any) -> Any:
    """A model on the CPU, in evaluation mode. No code in the file is run.

    Args:
        path: one of our checkpoints, a file of the papers' authors, or a run's folder, of which the newest is taken.
        overrides: settings that no weight depends on, such as `capacity` or `iterations`.
    """
    file = checkpoint_in(Path(path))
    with file.open("rb") as opened:
        start = opened.read(40)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file}: is a Git LFS pointer and not the checkpoint; run git lfs pull")
    if start[8:9] == b"{" or file.suffix == ".safetensors":
        checkpoint = read_checkpoint(file)
        return build_trained(
            file, FAMILIES[checkpoint.header.family], checkpoint.header.config, overrides, checkpoint.weights
        )
    if torch_file.is_torch_file(start):
        return _from_torch(file, overrides)
    if file.suffix == ".flax" or b"\x81" <= start[:1] <= b"\x8f":
        return _from_flax(file, overrides)
    raise ValueError(f"{file}: is not a checkpoint; we read our .safetensors files and the papers' authors' files")


def load_kind(path: str | os.PathLike[str], kind: type, **overrides: Any) -> Any:
    if not isinstance(model := load(path, **overrides), kind):
        raise ValueError(f"{path}: is a checkpoint of another model: {type(model).__name__}, and not {kind.__name__}")
    return model


def load_detector(path: str | os.PathLike[str]) -> Any:
    weights = torch_file.read_torch(Path(path))
    if not _has(weights, _DETECTOR_PREFIX):
        raise ValueError(f"{path}: is a checkpoint of another model, and not of the detector")
    return _detector(Path(path), weights)


def _detector(file: Path, weights: Mapping[str, Tensor]) -> nn.Module:
    from statm_models.families.stket.detector import Detector

    with torch.device("meta"):
        detector = Detector()
    counters = {name: torch.tensor(0) for name in detector.state_dict() if name.endswith("num_batches_tracked")}
    weights = {name: x.float() for name, x in weights.items()} | counters
    with errors_named(file):
        expect_fit(detector, weights)
    detector.load_state_dict(weights, assign=True)
    return detector.freeze()


def checkpoint_in(path: Path) -> Path:
    if not existing(path).is_dir():
        return path
    if (path / RESULT_NAME).exists():
        return path / RESULT_NAME
    for pattern in ("checkpoint-*.safetensors", "ckpt-*.flax", "checkpoints-0/ckpt-*.flax"):
        if files := by_number(path.glob(pattern)):
            return files[-1]
    raise FileNotFoundError(f"{path}: the folder holds no checkpoint")


def by_number(files: Iterable[Path]) -> list[Path]:
    numbered = [(int(match[1]), file) for file in files if (match := re.fullmatch(r"\w+?[-_](\d+)", file.stem))]
    return [file for _, file in sorted(numbered)]


def _has(weights: Mapping[str, Tensor], prefix: str) -> bool:
    return any(name.startswith(prefix) for name in weights)


def _from_torch(file: Path, overrides: Mapping[str, Any]) -> nn.Module:
    weights = torch_file.read_torch(file)
    if _has(weights, _DETECTOR_PREFIX):
        if overrides:
            raise ValueError(f"{file}: holds the detector, which has no setting {next(iter(overrides))!r}")
        return _detector(file, weights)
    for prefix, (implied_config, guessed) in _TORCH_MODELS.items():
        if _has(weights, prefix):
            with errors_named(file):
                model = _published(file, implied_config(weights), weights, overrides)
                if isinstance(model, STKET) and not stket_layout.trained_classifier(weights):
                    model.config.expect_weights_fit(replace(model.config, protocol="predcls"))
            _warn_of_guesses(file, model.config, guessed, overrides)
            return model
    raise ValueError(
        f"{file}: holds no model that we know; we read the published STEVE, SlotFormer, its SAVi and Aloe, STKET and "
        "its detector. A state dict of one of our own models goes into create() by load_state_dict"
    )


def _from_flax(file: Path, overrides: Mapping[str, Any]) -> nn.Module:
    arrays = flax_file.read_flax(file)
    with errors_named(file):
        implied = flax_file.implied_config(arrays)
        model = _published(file, implied, arrays, overrides)
    _warn_of_guesses(file, model.config, flax_file.unrecorded(implied), overrides)
    return model


def _published(file: Path, implied: Any, arrays: Mapping[str, Any], overrides: Mapping[str, Any]) -> Any:
    family = family_of(implied)
    expect_known("this model", overrides, family.config)
    model = build_unfilled(file, family, asdict(implied) | dict(overrides))
    load_weights(model, arrays)
    expect_effective(unused_in(model.config), overrides, vars(model.config), vars(implied))
    return model.eval()


def _warn_of_guesses(file: Path, config: object, guessed: Iterable[str], overrides: Mapping[str, Any]) -> None:
    settled = overrides.keys() | unused_in(config).keys()
    if values := [f"{name}={getattr(config, name)}" for name in guessed if name not in settled]:
        message = f"does not record every setting; using {', '.join(values)}. Set these as they were in training"
        warnings.warn(f"{file}: {message}", stacklevel=4)
