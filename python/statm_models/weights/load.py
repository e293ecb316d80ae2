"""`load`: a model from any checkpoint that we read."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from statm_models.families import FAMILIES, Family
from statm_models.files import existing, naming
from statm_models.presets import expect_known
from statm_models.weights import stket_layout, torch_file
from statm_models.weights.arrays import load_weights
from statm_models.weights.build import build_trained, build_unfilled, expect_fit
from statm_models.weights.checkpoint import read_checkpoint
from statm_models.weights.flax_file import implied_config, read_flax

RESULT_NAME = "model.safetensors"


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
        kind, weights = torch_file.read_torch(file)
        if kind == torch_file.DETECTOR:
            return _detector(file, weights)
        return _published(file, FAMILIES["stket"], stket_layout.implied_config, weights, overrides)
    if file.suffix == ".flax" or b"\x81" <= start[:1] <= b"\x8f":
        return _from_flax(file, overrides)
    raise ValueError(f"{file}: is not a checkpoint; we read our .safetensors files and the papers' authors' files")


def load_kind(path: str | os.PathLike[str], kind: type, **overrides: Any) -> Any:
    if not isinstance(model := load(path, **overrides), kind):
        raise ValueError(f"{path}: is a checkpoint of another model: {type(model).__name__}, and not {kind.__name__}")
    return model


def load_detector(path: str | os.PathLike[str]) -> Any:
    kind, weights = torch_file.read_torch(Path(path))
    if kind != torch_file.DETECTOR:
        raise ValueError(f"{path}: is a checkpoint of another model, and not of the detector")
    return _detector(Path(path), weights)


def _detector(file: Path, weights: Mapping[str, Tensor]) -> nn.Module:
    from statm_models.stket.detector import Detector

    with torch.device("meta"):
        detector = Detector()
    counters = {name: torch.tensor(0) for name in detector.state_dict() if name.endswith("num_batches_tracked")}
    weights = {name: x.float() for name, x in weights.items()} | counters
    with naming(file):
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


def _published(file: Path, family: Family, implied: Callable, arrays: Mapping, overrides: Mapping[str, Any]) -> Any:
    with naming(file):
        expect_known("this model", overrides, family.config)
        model = build_unfilled(file, family, asdict(implied(arrays)) | dict(overrides))
        load_weights(model, arrays)
    return model.eval()


def _from_flax(file: Path, overrides: Mapping[str, Any]) -> nn.Module:
    model = _published(file, FAMILIES["savi"], implied_config, read_flax(file), overrides)
    if model.config.transformer_layers and "iterations" not in overrides:
        message = "does not record its corrector's iterations, and SAVi++ was trained with 1 or 2; using 1"
        warnings.warn(f"{file}: {message}. Set iterations to choose", stacklevel=3)
    return model
