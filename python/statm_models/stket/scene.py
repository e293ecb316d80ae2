"""One video's detections with its truth, and the .npz file that holds them."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from statm_kernels.ops.checks import expect_shape
from statm_models.files import NPY_ERRORS, atomic, naming
from statm_models.metrics.recall import Graph
from statm_models.stket.detections import Detections

FORMAT_VERSION = 1
MAX_BYTES = 8 << 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, RuntimeError)
_TRUE = ("boxes", "box_frame", "labels", "pairs")


@dataclass
class Scene:
    """The pairs of `detections` may be more than the model is given: the annotated ones come first."""

    detections: Detections
    truth: Graph | None = None
    # Whether the first pairs are the truth's, in its order. Training needs that.
    aligned: bool = True

    def with_pairs(self, pairs: Tensor) -> Detections:
        """Of the pairs that have union features, these. The two boxes of a pair may come in either order."""
        found = self.detections
        if torch.equal(pairs, found.pairs[: len(pairs)]):
            index: slice | list[int] = slice(len(pairs))
        else:
            places = {frozenset(pair): place for place, pair in enumerate(found.pairs.tolist())}
            if lacking := [pair for pair in pairs.tolist() if frozenset(pair) not in places]:
                raise ValueError(
                    f"boxes {lacking[0]} were paired, but have no union features; sgcls needs all of a frame's"
                )
            index = [places[frozenset(pair)] for pair in pairs.tolist()]
        return Detections(**found.tensors() | {"pairs": pairs, "union_features": found.union_features[index]})

    def annotated(self) -> tuple[Detections, Tensor]:
        """What training takes."""
        if self.truth is None or not self.aligned:
            raise ValueError("training needs targets for the pairs of the detections themselves")
        return self.with_pairs(self.detections.pairs[: len(self.truth.pairs)]), torch.tensor(self.truth.predicates)


def write_scene(scene: Scene, path: Path) -> None:
    """Union features are most of the bytes, and are stored in half precision where they fit."""
    arrays = {name: x.cpu() for name, x in scene.detections.tensors().items()}
    if (half := arrays["union_features"].half()).isfinite().all():
        arrays["union_features"] = half
    stored: dict[str, Any] = {name: x.numpy() for name, x in arrays.items()} | {"format_version": FORMAT_VERSION}
    if scene.truth is not None:
        stored["targets"] = scene.truth.predicates
        stored |= {} if scene.aligned else {f"true_{name}": getattr(scene.truth, name) for name in _TRUE}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **stored)


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Those named, or all."""
    with naming(path, "not readable as detections ({})", *NPY_ERRORS, *_ZIP_ERRORS):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it exceeds the limit of {MAX_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as file:
            if (version := file.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
            return {name: file[name] for name in names or file}


def read_scene(path: Path) -> Scene:
    arrays = read_arrays(path)
    with naming(path):
        return _scene(arrays)


def _scene(arrays: Mapping[str, np.ndarray]) -> Scene:
    names = [field.name for field in fields(Detections) if field.default is not None or field.name in arrays]
    detections, aligned = (
        Detections(**{name: torch.from_numpy(arrays[name]) for name in names}),
        "true_pairs" not in arrays,
    )
    given = {name: getattr(detections, name).numpy() if aligned else arrays[f"true_{name}"] for name in _TRUE}
    targets = arrays["targets"]
    if aligned:
        given["pairs"] = given["pairs"][: len(targets)]
    expect_shape("targets", torch.from_numpy(targets), "RP", (len(given["pairs"]), None))
    truth = Graph(predicates=targets, **given)
    if not np.isin(targets, (0, 1)).all() or (np.diff(truth.pair_frame) < 0).any():
        raise ValueError("targets must be 0 or 1, and their pairs ordered by frame")
    return Scene(detections, truth, aligned)
