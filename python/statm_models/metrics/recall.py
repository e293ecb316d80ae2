"""Recall of scene graph triplets, as Action Genome is scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from statm_models.util.indexing import box_iou, matches

CONSTRAINTS, KS = ("with", "semi", "no"), (10, 20, 50, 100)
_LEAST_IOU, _SEMI_THRESHOLD = 0.5, 0.9


class Graph(NamedTuple):
    """One video's boxes and pairs, the pairs ordered by frame."""

    boxes: np.ndarray
    box_frame: np.ndarray
    labels: np.ndarray
    pairs: np.ndarray
    # [pairs, predicates]. The truth is multi-hot; a prediction has logits for attention and then probabilities.
    predicates: np.ndarray
    object_scores: np.ndarray | None = None

    @property
    def pair_frame(self) -> np.ndarray:
        return self.box_frame[self.pairs[:, 1]]


def candidates(graph: Graph, groups: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each predicate's probability, [pairs, predicates]; and whether it is a candidate, by constraint before that."""
    attention, *others = np.split(graph.predicates.astype(np.float64), np.cumsum(groups)[:-1], axis=1)
    shares = np.exp(attention - attention.max(axis=1, keepdims=True))
    best = [np.arange(x.shape[1]) == x.argmax(axis=1)[:, None] for x in (attention, *others)]
    semi = np.concatenate([best[0], *(x > _SEMI_THRESHOLD for x in others)], axis=1)
    allowed = np.stack([np.concatenate(best, axis=1), semi, np.ones_like(semi)])
    return np.concatenate([shares / shares.sum(axis=1, keepdims=True), *others], axis=1), allowed


class Recall:
    """Add videos one by one. Arrays are [constraints, Ks, ...]."""

    def __init__(self, groups: Sequence[int] = (3, 6, 17)) -> None:
        self._groups, self._frames = groups, [np.zeros((len(CONSTRAINTS), len(KS), 0))]
        self.hits = np.zeros((len(CONSTRAINTS), len(KS), sum(groups)), np.int64)
        self.counts = np.zeros(sum(groups), np.int64)

    def add(self, truth: Graph, predicted: Graph) -> None:
        if not np.isfinite(predicted.predicates).all():
            raise ValueError("the predicted scores are not finite")
        # A spatial triplet has the object first, but it does so on both sides, so pairs match alike for all predicates.
        true_row, row = matches(truth.pair_frame, predicted.pair_frame)
        ours, theirs = predicted.pairs[row], truth.pairs[true_row]
        same = (predicted.labels[ours] == truth.labels[theirs]).all(axis=1)
        same[same] = (box_iou(predicted.boxes[ours[same]], truth.boxes[theirs[same]]) >= _LEAST_IOU).all(axis=1)
        best = np.full((len(truth.pairs), len(CONSTRAINTS), len(self.counts)), max(KS))
        np.minimum.at(best, true_row[same], self._ranks(predicted)[:, row[same]].swapaxes(0, 1))
        held = truth.predicates.astype(bool)
        hit = (best[:, :, None] < np.array(KS)[:, None]) & held[:, None, None]
        self.hits += hit.sum(axis=0)
        self.counts += held.sum(axis=0)
        starts = np.unique(truth.pair_frame, return_index=True)[1]
        found, present = np.add.reduceat(hit.sum(axis=3), starts), np.add.reduceat(held.sum(axis=1), starts)
        self._frames.append(np.moveaxis(found[present > 0], 0, 2) / present[present > 0])

    def _ranks(self, graph: Graph) -> np.ndarray:
        """Each triplet's place among its frame's candidates, [constraints, pairs, predicates]. Ties go by order."""
        scores, allowed = candidates(graph, self._groups)
        if graph.object_scores is not None:
            scores *= graph.object_scores[graph.pairs].prod(axis=1, keepdims=True, dtype=np.float64)
        _, starts, frame, sizes = np.unique(
            graph.pair_frame, return_index=True, return_inverse=True, return_counts=True
        )
        place, shape = np.arange(len(frame)) - starts[frame], (len(sizes), sizes.max(initial=0), len(self.counts))
        table, flags = np.full(shape, -1.0), np.zeros((len(CONSTRAINTS), *shape), bool)
        table[frame, place], flags[:, frame, place] = scores, allowed
        width = shape[1] * shape[2]
        order = (-table.reshape(len(sizes), width)).argsort(axis=1, kind="stable") + width * np.arange(len(sizes))[
            :, None
        ]
        flags = flags.reshape(len(CONSTRAINTS), -1)
        ranks = np.empty(flags.shape, np.int32)
        ranks[:, order] = flags[:, order].cumsum(axis=2, dtype=np.int32) - 1
        return np.where(allowed, ranks.reshape(len(CONSTRAINTS), *shape)[:, frame, place], max(KS))

    @property
    def by_frame(self) -> np.ndarray:
        """Of each frame that has true triplets."""
        return np.concatenate(self._frames, axis=2)

    @property
    def by_predicate(self) -> np.ndarray:
        """Pooled over the videos; 0 for a predicate that never occurs."""
        return self.hits / self.counts.clip(min=1)

    def summary(self) -> dict[str, float]:
        """R@K is the mean over frames, and mR@K over predicates."""
        if not self.counts.any():
            raise ValueError("the videos have no true triplets to score")
        means = {"R": self.by_frame.mean(axis=2), "mR": self.by_predicate.mean(axis=2)}
        return {
            f"{constraint}/{name}@{k}": float(values[i, j])
            for i, constraint in enumerate(CONSTRAINTS)
            for name, values in means.items()
            for j, k in enumerate(KS)
        }
