"""Recall of scene graph triplets, as Action Genome is scored."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from statm_models.util.boxes import box_iou
from statm_models.util.ragged import matches

# Which of a pair's predicates are candidates: the best of each group; the best attention and all likely others; or all.
CONSTRAINTS = ("with", "semi", "no")
KS = (10, 20, 50, 100)
_MIN_IOU = 0.5
_SEMI_THRESHOLD = 0.9
_UNRANKED = max(KS)


class Graph(NamedTuple):
    """One video's boxes and pairs, the pairs ordered by frame."""

    boxes: np.ndarray  # [K, 4]
    box_frame: np.ndarray  # [K]
    labels: np.ndarray  # [K]
    pairs: np.ndarray  # [pairs, 2], the person's box and the object's
    # [pairs, predicates]. The truth is multi-hot; a prediction has logits for attention and then probabilities.
    predicates: np.ndarray
    object_scores: np.ndarray | None = None

    @property
    def pair_frame(self) -> np.ndarray:
        """Each pair's frame."""
        return self.box_frame[self.pairs[:, 1]]


def candidates(graph: Graph, groups: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each predicate's probability, [pairs, predicates], and which are candidates, [constraints, pairs, predicates].

    Args:
        graph: a prediction.
        groups: how many predicates each group has. The first is attention.
    """
    attention, *others = np.split(graph.predicates.astype(np.float64), np.cumsum(groups)[:-1], axis=1)
    exponentials = np.exp(attention - attention.max(axis=1, keepdims=True))
    attention_probs = exponentials / exponentials.sum(axis=1, keepdims=True)
    with_constraint = np.concatenate([_is_best(attention), *map(_is_best, others)], axis=1)
    semi_constraint = np.concatenate([_is_best(attention), *(x > _SEMI_THRESHOLD for x in others)], axis=1)
    allowed = np.stack([with_constraint, semi_constraint, np.ones_like(semi_constraint)])
    return np.concatenate([attention_probs, *others], axis=1), allowed


def _is_best(scores: np.ndarray) -> np.ndarray:
    return np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]


class Recall:
    """Accumulates Recall@K over videos.

    Args:
        groups: how many attention, spatial and contact predicates there are.

    Attributes:
        hits: [constraints, Ks, predicates], the true triplets that were among their frame's top K.
        counts: [predicates], all true triplets.
    """

    def __init__(self, groups: Sequence[int] = (3, 6, 17)) -> None:
        self._groups = groups
        self._frames = [np.zeros((len(CONSTRAINTS), len(KS), 0))]
        self.hits = np.zeros((len(CONSTRAINTS), len(KS), sum(groups)), np.int64)
        self.counts = np.zeros(sum(groups), np.int64)

    def add(self, truth: Graph, predicted: Graph) -> None:
        """Score one video."""
        if not np.isfinite(predicted.predicates).all():
            raise ValueError("the predicted scores are not finite")
        # A spatial triplet has the object first, but it does so on both sides, so pairs match alike for all predicates.
        true_row, row = matches(truth.pair_frame, predicted.pair_frame)
        predicted_pairs = predicted.pairs[row]
        true_pairs = truth.pairs[true_row]
        same = (predicted.labels[predicted_pairs] == truth.labels[true_pairs]).all(axis=1)
        ious = box_iou(predicted.boxes[predicted_pairs[same]], truth.boxes[true_pairs[same]])
        same[same] = (ious >= _MIN_IOU).all(axis=1)

        best_rank = np.full((len(truth.pairs), len(CONSTRAINTS), len(self.counts)), _UNRANKED)
        np.minimum.at(best_rank, true_row[same], self._ranks(predicted)[:, row[same]].swapaxes(0, 1))
        held = truth.predicates.astype(bool)
        in_top_k = best_rank[:, :, None] < np.array(KS)[:, None]
        hit = in_top_k & held[:, None, None]  # [pairs, constraints, Ks, predicates]
        self.hits += hit.sum(axis=0)
        self.counts += held.sum(axis=0)

        _, frame_starts = np.unique(truth.pair_frame, return_index=True)
        frame_hits = np.add.reduceat(hit.sum(axis=3), frame_starts)
        frame_counts = np.add.reduceat(held.sum(axis=1), frame_starts)
        scored = frame_counts > 0
        self._frames.append(np.moveaxis(frame_hits[scored], 0, 2) / frame_counts[scored])

    def _ranks(self, graph: Graph) -> np.ndarray:
        """Each triplet's place among its frame's candidates, [constraints, pairs, predicates]. Ties go by order."""
        scores, allowed = candidates(graph, self._groups)
        if graph.object_scores is not None:
            scores *= graph.object_scores[graph.pairs].prod(axis=1, keepdims=True, dtype=np.float64)
        _, starts, frame, sizes = np.unique(
            graph.pair_frame, return_index=True, return_inverse=True, return_counts=True
        )
        # Frames are padded to the same number of pairs, so that one call sorts them all.
        place = np.arange(len(frame)) - starts[frame]
        frame_count = len(sizes)
        most_pairs = sizes.max(initial=0)
        shape = (frame_count, most_pairs, len(self.counts))
        padded_scores = np.full(shape, -1.0)
        padded_scores[frame, place] = scores
        padded_allowed = np.zeros((len(CONSTRAINTS), *shape), bool)
        padded_allowed[:, frame, place] = allowed

        per_frame = most_pairs * len(self.counts)
        order = (-padded_scores.reshape(frame_count, per_frame)).argsort(axis=1, kind="stable")
        order += per_frame * np.arange(frame_count)[:, None]  # into all frames' triplets
        flat_allowed = padded_allowed.reshape(len(CONSTRAINTS), -1)
        ranks = np.empty(flat_allowed.shape, np.int32)
        ranks[:, order] = flat_allowed[:, order].cumsum(axis=2, dtype=np.int32) - 1
        return np.where(allowed, ranks.reshape(padded_allowed.shape)[:, frame, place], _UNRANKED)

    @property
    def by_frame(self) -> np.ndarray:
        """The recall of each frame that has true triplets, [constraints, Ks, frames]."""
        return np.concatenate(self._frames, axis=2)

    @property
    def by_predicate(self) -> np.ndarray:
        """Each predicate's recall over all videos, [constraints, Ks, predicates]; 0 for one that never occurs."""
        return self.hits / self.counts.clip(min=1)

    def summary(self) -> dict[str, float]:
        """Scores named such as "with/R@20". R@K is the mean over frames, and mR@K over predicates."""
        if not self.counts.any():
            raise ValueError("the videos have no true triplets to score")
        means = {"R": self.by_frame.mean(axis=2), "mR": self.by_predicate.mean(axis=2)}
        return {
            f"{constraint}/{name}@{k}": float(values[i, j])
            for i, constraint in enumerate(CONSTRAINTS)
            for name, values in means.items()
            for j, k in enumerate(KS)
        }
