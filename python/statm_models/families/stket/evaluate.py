"""Scoring STKET's scene graphs."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from statm_models.families.stket.folding import folded_if_unmodified
from statm_models.families.stket.model import STKET
from statm_models.families.stket.protocols import predict
from statm_models.families.stket.scene import Scene
from statm_models.families.stket.scene_checks import check_each, count_true_triplets
from statm_models.families.stket.scenes import OwnDetections, open_split
from statm_models.metrics.recall import CONSTRAINTS, KS, Recall
from statm_models.training.scoring import Batches, Scores, Session, map_batches

_VIDEOS_AT_ONCE = 8


def evaluate(
    model: STKET,
    session: Session,
    *,
    split: str = "test",
    detector: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Scores:
    """Recall and mean recall of the scene graphs. `cache` is a folder in which to keep the detector's features."""
    config = model.config
    videos = open_split(session.data, split, config, detector, Path(cache) if cache else None, session.device)
    indices = range(len(videos.names))
    if isinstance(videos, OwnDetections):
        if detector or cache:
            raise ValueError(f"detector and cache have no effect, as {session.data} holds detections and no frames")
        check_each(
            videos.files(indices, training=False), lambda file: count_true_triplets(file, config, all_pairs=True)
        )
    elif cache:
        videos.files(indices, training=False)
    recall = recall_over(model, videos.scene, videos.names, session.batch_size or _VIDEOS_AT_ONCE, "Evaluating")
    by_predicate = {
        f"{constraint}/R@{k}": dict(zip(config.predicate_labels, recall.by_predicate[i, j].tolist(), strict=True))
        for i, constraint in enumerate(CONSTRAINTS)
        for j, k in enumerate(KS)
    }
    details = {
        "by_predicate": by_predicate,
        "triplets": dict(zip(config.predicate_labels, recall.counts.tolist(), strict=True)),
    }
    protocol: dict[str, object] = {
        "data": videos.description,
        "protocol": config.protocol,
        "contact_threshold": config.contact_threshold,
        "R@K": "the mean over frames; with, semi and no name the constraint",
        "mR@K": "the mean over predicates, each pooled over the split",
    }
    return Scores(
        {"videos": len(indices), "frames": recall.by_frame.shape[2]}, dict(recall.summary()), protocol, details
    )


def recall_over(
    model: STKET,
    read: Callable[[int], Scene],
    names: Sequence[str],
    batch_size: int = _VIDEOS_AT_ONCE,
    description: str | None = None,
) -> Recall:
    """The recall over the named videos.

    Args:
        read: gives the scene of the video with that index in `names`.
        description: of the progress bar. None shows no bar.
    """
    model = folded_if_unmodified(model)
    recall = Recall(model.config.predicates)

    def score(scenes: list[Scene], indices: list[int]) -> None:
        try:
            for scene, graph in zip(scenes, predict(model, scenes), strict=True):
                assert scene.truth is not None
                recall.add(scene.truth, graph)
        except ValueError as error:
            raise ValueError(f"in {', '.join(names[index] for index in indices)}: {error}") from None

    # Reading may run the detector on the GPU, so it takes no workers and no pinned memory.
    batches: Batches[Scene, list[Scene]] = Batches(range(len(names)), read, list, batch_size)
    map_batches(score, batches, device=torch.device("cpu"), workers=0, description=description)
    return recall
