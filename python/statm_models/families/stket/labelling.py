"""From class probabilities to labels and pairs, as SGCls and SGDet do at test time. Column j is class j + 1."""

from typing import NamedTuple

import numpy as np

from statm_models.families.stket.config import PERSON
from statm_models.util.indexing import best_in, box_iou, matches

# A box of one of these is also proposed as its next best class: book, chair and food.
_DOUBTED = (5, 8, 17)
_MERGING_IOU, _MATCHING_IOU = 0.6, 0.5


class Labelled(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    pairs: np.ndarray


def label(probs: np.ndarray, frames: np.ndarray, thin_duplicates: bool = False) -> Labelled:
    """Each frame's likeliest person is paired with its other boxes. SGCls also thins the commonest label to one box."""
    labels, scores = probs[:, 1:].argmax(axis=1) + 2, probs[:, 1:].max(axis=1)
    persons = best_in(frames, probs[:, 0])
    labels[persons], scores[persons] = PERSON, probs[persons, 0]
    place = frames[persons].searchsorted(frames)
    if thin_duplicates and len(probs):
        tally = np.zeros((len(persons), probs.shape[1] + 1), np.int64)
        np.add.at(tally, (place, labels), 1)
        common = np.flatnonzero(labels == tally.argmax(axis=1)[place])
        losers = np.delete(common, best_in(place[common], probs[common, labels[common] - 1]))
        rest = np.where(np.arange(probs.shape[1]) == labels[losers, None] - 1, 0, probs[losers])
        labels[losers], scores[losers] = rest.argmax(axis=1) + 1, rest.max(axis=1)
    objects = np.flatnonzero(labels != PERSON)
    objects = objects[frames[objects].argsort(kind="stable")]
    return Labelled(labels, scores, np.stack([persons[place[objects]], objects], axis=1))


def merge_detections(boxes: np.ndarray, probs: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """SGDet's boxes, as indices of the detections, with their probabilities: by frame, class and falling score."""
    source = np.arange(len(boxes))
    for doubted in _DOUBTED:
        chosen = probs.argmax(axis=1) == doubted - 1
        copies = np.where(np.arange(probs.shape[1]) == doubted - 1, 0, probs[chosen])
        source, probs = np.concatenate([source, source[chosen]]), np.concatenate([probs, copies])
    groups = frames[source] * probs.shape[1] + probs.argmax(axis=1)
    order = np.lexsort((-probs.max(axis=1), groups))
    source, probs, groups = source[order], probs[order], groups[order]
    kept = np.ones(len(source), bool)
    better, worse = matches(groups, groups)
    overlap = (better < worse) & (box_iou(boxes[source[better]], boxes[source[worse]]) > _MERGING_IOU)
    for first, second in zip(better[overlap], worse[overlap], strict=True):
        kept[second] &= ~kept[first]
    return source[kept], probs[kept]


def assign(boxes: np.ndarray, true_boxes: np.ndarray, true_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For SGDet's training, in one frame: each detection's class, and each true box's own detection or -1."""
    ious, claimed = box_iou(boxes[:, None], true_boxes), np.full(len(true_boxes), -1)
    labels = np.where(ious.max(axis=1) > _MATCHING_IOU, true_labels[ious.argmax(axis=1)], 0)
    for index, overlaps in enumerate(ious.T):
        if overlaps.max(initial=0) > _MATCHING_IOU:
            claimed[index] = best = overlaps.argmax()
            labels[best], ious[best] = true_labels[index], 0
    return labels, claimed
