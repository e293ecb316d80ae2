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

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import UNION_SIDE, STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.metrics.recall import Graph
from statm_models.util.files import NPY_ERRORS, atomic, errors_named

FORMAT_VERSION = 1
MAX_BYTES = 8 << 30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, OSError, RuntimeError)
_TRUTH_FIELDS = ("boxes", "box_frame", "labels", "pairs")


@dataclass
class Scene:
    """One video's detections, and its true graph if that is known.

    The pairs of `detections` may be more than the model is given: the annotated ones come first.
    """

    detections: Detections
    truth: Graph | None = None
    # Whether the first pairs are the truth's, in its order. Training needs that.
    aligned: bool = True

    def pair_rows(self) -> dict[frozenset[int], int]:
        """Each pair's row of union features, by its two boxes."""
        return {frozenset(pair): row for row, pair in enumerate(self.detections.pairs.tolist())}

    def with_pairs(self, pairs: Tensor) -> Detections:
        """The detections with only these `pairs`, [R, 2]. Each needs union features, with its boxes in either order."""
        found = self.detections
        if torch.equal(pairs, found.pairs[: len(pairs)]):
            index: slice | list[int] = slice(len(pairs))
        else:
            places = self.pair_rows()
            if lacking := [pair for pair in pairs.tolist() if frozenset(pair) not in places]:
                raise ValueError(
                    f"boxes {lacking[0]} were paired, but have no union features; sgcls needs all of a frame's"
                )
            index = [places[frozenset(pair)] for pair in pairs.tolist()]
        return Detections(**found.tensors() | {"pairs": pairs, "union_features": found.union_features[index]})

    def annotated(self) -> tuple[Detections, Tensor]:
        """What training takes: the detections with their annotated pairs, and multi-hot targets [pairs, predicates]."""
        if self.truth is None or not self.aligned:
            raise ValueError("training needs targets for the pairs of the detections themselves")
        annotated_pairs = self.detections.pairs[: len(self.truth.pairs)]
        return self.with_pairs(annotated_pairs), torch.tensor(self.truth.predicates)

    def as_given(self) -> Detections:
        """What PredCls and SGDet are tested on: the annotated pairs if they come first, and otherwise all."""
        if self.truth is None or not self.aligned:
            return self.detections
        detections, _ = self.annotated()
        return detections


def write_scene(scene: Scene, path: Path) -> None:
    """Write an .npz file. Union features are most of its bytes, and are stored in half precision where they fit."""
    arrays = {name: x.cpu() for name, x in scene.detections.tensors().items()}
    if (half := arrays["union_features"].half()).isfinite().all():
        arrays["union_features"] = half
    stored: dict[str, Any] = {name: x.numpy() for name, x in arrays.items()} | {"format_version": FORMAT_VERSION}
    if scene.truth is not None:
        stored["targets"] = scene.truth.predicates
        if not scene.aligned:
            stored |= {f"true_{name}": getattr(scene.truth, name) for name in _TRUTH_FIELDS}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **stored)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    with errors_named(path, "not readable as detections ({})", *NPY_ERRORS, *_ZIP_ERRORS):
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it exceeds the limit of {MAX_BYTES:,} bytes")
        with np.load(path, allow_pickle=False) as file:
            if (version := file.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
            return dict(file)


def read_scene(path: Path, config: STKETConfig) -> Scene:
    """Read an .npz file of detections and targets. A ValueError names the file and what is wrong with it."""
    arrays = _read_arrays(path)
    with errors_named(path):
        return _scene(_with_empty_lists_shaped(arrays, config), config)


def _with_empty_lists_shaped(arrays: Mapping[str, np.ndarray], config: STKETConfig) -> dict[str, np.ndarray]:
    """NumPy saves an empty list with one axis, whatever its entries would have been."""
    entry_shapes = {
        "features": (config.feature_dim,),
        "union_features": (config.union_channels, UNION_SIDE, UNION_SIDE),
        "boxes": (4,),
        "pairs": (2,),
        "detector_probs": (config.object_classes - 1,),
        "targets": (sum(config.predicates),),
    }
    return {
        name: x.reshape(0, *entry_shapes.get(name.removeprefix("true_"), ())) if x.shape == (0,) else x
        for name, x in arrays.items()
    }


def _scene(arrays: Mapping[str, np.ndarray], config: STKETConfig) -> Scene:
    names = [field.name for field in fields(Detections) if field.default is not None or field.name in arrays]
    detections = Detections(**{name: torch.from_numpy(arrays[name]) for name in names})
    aligned = "true_pairs" not in arrays
    targets = arrays["targets"]
    if aligned:
        given = {name: getattr(detections, name).numpy() for name in _TRUTH_FIELDS}
        given["pairs"] = given["pairs"][: len(targets)]
    else:
        given = _separate_truth(arrays, config)
    expect_shape("targets", torch.from_numpy(targets), "RP", (len(given["pairs"]), sum(config.predicates)))
    if not np.isin(given["pairs"], range(len(given["boxes"]))).all():
        raise ValueError(f"{'pairs' if aligned else 'true_pairs'} must lie between 0 and {len(given['boxes']) - 1}")
    truth = Graph(predicates=targets, **given)
    if not np.isin(targets, (0, 1)).all() or (np.diff(truth.pair_frame) < 0).any():
        raise ValueError("targets must be 0 or 1, and their pairs ordered by frame")
    return Scene(detections, truth, aligned)


def _separate_truth(arrays: Mapping[str, np.ndarray], config: STKETConfig) -> dict[str, np.ndarray]:
    truth = {name: arrays[f"true_{name}"] for name in _TRUTH_FIELDS}
    count = len(truth["boxes"])
    shapes = {"boxes": (count, 4), "box_frame": (count,), "labels": (count,), "pairs": (len(truth["pairs"]), 2)}
    for name, shape in shapes.items():
        if truth[name].shape != shape:
            raise ValueError(f"true_{name} must have shape {list(shape)}, got {list(truth[name].shape)}")
        if not np.isfinite(truth[name]).all():
            raise ValueError(f"true_{name} has values that are not finite")
    for name in ("box_frame", "labels", "pairs"):
        if (truth[name] % 1).any():
            raise ValueError(f"true_{name} must hold integers")
        truth[name] = truth[name].astype(np.int64)
    if not np.isin(truth["labels"], range(config.object_classes)).all():
        raise ValueError(f"true_labels must lie between 0 and {config.object_classes - 1}")
    return truth
