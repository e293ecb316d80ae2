"""From class probabilities to labels and pairs, as SGCls and SGDet do at test time. Column j is class j + 1."""

from typing import NamedTuple

import numpy as np

from statm_models.families.stket.config import PERSON
from statm_models.util.boxes import box_iou
from statm_models.util.ragged import argmax_by_group, matches

# A box of one of these is also proposed as its next best class: book, chair and food.
_DOUBTED = (5, 8, 17)
_MERGING_IOU = 0.6
_MATCHING_IOU = 0.5


class Labelled(NamedTuple):
    """The classes of K boxes, and their R pairs."""

    labels: np.ndarray  # [K]
    scores: np.ndarray  # [K], each label's probability
    pairs: np.ndarray  # [R, 2], the person's box and the object's, ordered by frame


def label(probs: np.ndarray, frames: np.ndarray, thin_duplicates: bool = False) -> Labelled:
    """Label each box, and pair each frame's likeliest person with its other boxes.

    Args:
        probs: [K, classes], without the background.
        frames: [K], each box's frame.
        thin_duplicates: as in SGCls, only one box of a frame keeps the commonest label. The rest take their next best.
    """
    person_probs = probs[:, 0]
    object_probs = probs[:, 1:]
    labels = object_probs.argmax(axis=1) + PERSON + 1
    scores = object_probs.max(axis=1)
    persons = argmax_by_group(frames, person_probs)
    labels[persons] = PERSON
    scores[persons] = person_probs[persons]
    frame_rank = frames[persons].searchsorted(frames)  # numbers the frames that have boxes
    if thin_duplicates and len(probs):
        tally = np.zeros((len(persons), probs.shape[1] + 1), np.int64)
        np.add.at(tally, (frame_rank, labels), 1)
        common = np.flatnonzero(labels == tally.argmax(axis=1)[frame_rank])
        winners = argmax_by_group(frame_rank[common], probs[common, labels[common] - 1])
        losers = np.delete(common, winners)
        remaining = _without_class(probs[losers], labels[losers, None])
        labels[losers] = remaining.argmax(axis=1) + 1
        scores[losers] = remaining.max(axis=1)
    objects = np.flatnonzero(labels != PERSON)
    objects = objects[frames[objects].argsort(kind="stable")]
    pairs = np.stack([persons[frame_rank[objects]], objects], axis=1)
    return Labelled(labels, scores, pairs)


def merge_detections(boxes: np.ndarray, probs: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """SGDet's boxes, as indices of the detections, with their probabilities: by frame, class and falling score.

    Args:
        boxes: [K, 4].
        probs: [K, classes], without the background.
        frames: [K], each box's frame.
    """
    source = np.arange(len(boxes))
    for doubted in _DOUBTED:
        chosen = probs.argmax(axis=1) == doubted - 1
        source = np.concatenate([source, source[chosen]])
        probs = np.concatenate([probs, _without_class(probs[chosen], doubted)])

    # Non-maximum suppression, within each frame and class.
    groups = frames[source] * probs.shape[1] + probs.argmax(axis=1)
    order = np.lexsort((-probs.max(axis=1), groups))
    source = source[order]
    probs = probs[order]
    groups = groups[order]
    survives = np.ones(len(source), bool)
    better, worse = matches(groups, groups)
    overlap = (better < worse) & (box_iou(boxes[source[better]], boxes[source[worse]]) > _MERGING_IOU)
    for first, second in zip(better[overlap], worse[overlap], strict=True):
        survives[second] &= ~survives[first]
    return source[survives], probs[survives]


def assign(boxes: np.ndarray, true_boxes: np.ndarray, true_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For SGDet's training, in one frame: each detection's class, and each true box's own detection or -1."""
    ious = box_iou(boxes[:, None], true_boxes)
    labels = np.where(ious.max(axis=1) > _MATCHING_IOU, true_labels[ious.argmax(axis=1)], 0)
    claimed = np.full(len(true_boxes), -1)
    for index, overlaps in enumerate(ious.T):
        if overlaps.max(initial=0) > _MATCHING_IOU:
            best = overlaps.argmax()
            claimed[index] = best
            labels[best] = true_labels[index]
            ious[best] = 0  # no later true box can claim it
    return labels, claimed


def _without_class(probs: np.ndarray, labels: np.ndarray | int) -> np.ndarray:
    """`probs` with 0 for that class, or for each row's own if `labels` is [rows, 1]."""
    return np.where(np.arange(probs.shape[1]) == labels - 1, 0, probs)
