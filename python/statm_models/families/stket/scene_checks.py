"""Whether files of detections fit a model. They are all checked before the first one is used."""

from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch import Tensor

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.rows import expect_video_fits
from statm_models.families.stket.scene import Scene, read_scene
from statm_models.util.files import errors_named
from statm_models.util.progress import with_progress

Result = TypeVar("Result")
_FILES_NAMED = 10


def training_example(file: Path, config: STKETConfig) -> tuple[Detections, Tensor]:
    """The detections with their annotated pairs, and the multi-hot targets [pairs, predicates]."""
    scene = read_scene(file, config)
    with errors_named(file):
        video, targets = scene.annotated()
        _expect_fit(video, config, classifies=config.protocol != "predcls")
        attention_predicates, _, _ = config.predicates
        if (targets[:, :attention_predicates].sum(dim=1) != 1).any():
            raise ValueError("targets must have exactly one attention predicate for each pair")
    return video, targets


def count_true_triplets(file: Path, config: STKETConfig, all_pairs: bool) -> int:
    """How many triplets hold in that file. It raises unless the file can be scored.

    With `all_pairs`, SGCls must be free to pair any two boxes of a frame.
    """
    scene = read_scene(file, config)
    with errors_named(file):
        if config.protocol == "sgcls":
            _expect_fit(scene.with_pairs(scene.detections.pairs[:0]), config, classifies=True)
            _expect_finite("union_features", scene.detections.union_features)
            if all_pairs:
                _expect_all_pairs(scene)
        else:
            _expect_fit(scene.as_given(), config, classifies=False)
    assert scene.truth is not None
    return int(scene.truth.predicates.sum())


def check_each(files: Sequence[Path], check: Callable[[Path], Result]) -> list[Result]:
    """What `check` returns for each file. Those for which it raises are named together."""
    results = []
    errors = []
    for file in with_progress(files, "Checking the detections", len(files)):
        try:
            results.append(check(file))
        except ValueError as error:
            errors.append(str(error))
    if len(errors) > _FILES_NAMED:
        errors[_FILES_NAMED:] = [f"and {len(errors) - _FILES_NAMED:,} more files"]
    if errors:
        raise ValueError("; ".join(errors))
    return results


def _expect_fit(video: Detections, config: STKETConfig, classifies: bool) -> None:
    expect_video_fits(video, config)
    _expect_finite("features", video.features)
    _expect_finite("union_features", video.union_features)
    if classifies:
        if video.detector_probs is None:
            raise ValueError(f"the object classifier of {config.protocol} needs detector_probs")
        expect_shape("detector_probs", video.detector_probs, "KC", (None, config.object_classes - 1))
        _expect_finite("detector_probs", video.detector_probs)


def _expect_finite(name: str, x: Tensor) -> None:
    if not x.isfinite().all():
        raise ValueError(f"{name} has values that are not finite")


def _expect_all_pairs(scene: Scene) -> None:
    frames = scene.detections.box_frame.numpy()
    known = scene.pair_rows()
    for frame in np.unique(frames):
        for pair in combinations(np.flatnonzero(frames == frame).tolist(), 2):
            if frozenset(pair) not in known:
                raise ValueError(
                    f"boxes {list(pair)} have no union features; testing sgcls needs every pair of a frame's boxes"
                )
