"""Scoring STKET's scene graphs."""

import os
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from statm_models.commands.evaluate import Scores, Session
from statm_models.families.stket.folding import folded_if_unmodified
from statm_models.families.stket.model import STKET
from statm_models.families.stket.protocols import predict
from statm_models.families.stket.scene import Scene
from statm_models.families.stket.scene_checks import check_each, count_true_triplets
from statm_models.families.stket.scenes import OwnDetections, open_split
from statm_models.metrics.recall import CONSTRAINTS, KS, Recall
from statm_models.util.progress import tracked

_VIDEOS_AT_ONCE = 8


def evaluate(
    model: STKET,
    session: Session,
    *,
    split: str = "test",
    detector: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Scores:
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
    scenes = map(videos.scene, tracked(indices, "Evaluating", len(indices)))
    recall = recall_over(model, scenes, videos.names, session.batch_size or _VIDEOS_AT_ONCE)
    by_predicate = {
        f"{constraint}/R@{k}": dict(zip(config.predicate_labels, recall.by_predicate[i, j].tolist(), strict=True))
        for i, constraint in enumerate(CONSTRAINTS)
        for j, k in enumerate(KS)
    }
    details = {
        "by_predicate": by_predicate,
        "triplets": dict(zip(config.predicate_labels, recall.counts.tolist(), strict=True)),
    }
    protocol = {
        "data": videos.description,
        "protocol": config.protocol,
        "contact_threshold": config.contact_threshold,
        "R@K": "the mean over frames; with, semi and no name the constraint",
        "mR@K": "the mean over predicates, each pooled over the split",
    }
    return Scores(
        {"videos": len(indices), "frames": recall.by_frame.shape[2]}, dict(recall.summary()), protocol, details
    )


def recall_over(model: STKET, scenes: Iterable[Scene], names: Sequence[str], at_once: int = _VIDEOS_AT_ONCE) -> Recall:
    model = folded_if_unmodified(model)
    recall, remaining = Recall(model.config.predicates), iter(scenes)
    for start in range(0, len(names), at_once):
        batch = list(islice(remaining, at_once))
        try:
            for scene, graph in zip(batch, predict(model, batch), strict=True):
                assert scene.truth is not None
                recall.add(scene.truth, graph)
        except ValueError as error:
            raise ValueError(f"in {', '.join(names[start : start + at_once])}: {error}") from None
    return recall
