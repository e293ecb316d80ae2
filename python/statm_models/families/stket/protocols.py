"""What each protocol takes from the detector, and how it gets from there to a scene graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from statm_kernels.toolkit import autocast_disabled
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.labelling import assign, label, merge_detections
from statm_models.families.stket.model import STKET
from statm_models.families.stket.scene import Scene
from statm_models.metrics.recall import Graph

if TYPE_CHECKING:
    from statm_models.families.stket.detector import Described, Detector, View


class Given(NamedTuple):
    """One frame's true boxes, the person's first, and their classes."""

    boxes: np.ndarray
    labels: np.ndarray


@torch.no_grad()
def observe(
    detector: "Detector", frame: Tensor, given: Given | None, protocol: str, training: bool, short_side: int
) -> Detections:
    """One frame's detections, on the CPU. The detector runs in float32, as lower precision changes its choices.

    Args:
        frame: uint8 RGB [3, height, width].
        given: the true boxes. Only testing SGDet needs none.
        protocol: "predcls", "sgcls" or "sgdet".
        training: whether the detections are for training.
        short_side: what the frame's shorter side is resized to.
    """
    from statm_models.families.stket.detector import Described, union_features

    with autocast_disabled():
        view = detector(frame, short_side)
        scores = None
        if protocol == "sgdet" and not training:
            found = detector.detect(view)
            boxes = found.boxes.cpu().numpy()
            source, probs = merge_detections(boxes, found.probs.cpu().numpy(), np.zeros(len(boxes), np.int64))
            labels, scores, pairs = label(probs, np.zeros(len(source), np.int64))
            found = Described(found.boxes[source], found.features[source], found.probs[source])
        else:
            assert given is not None
            found, labels, places = _true_boxes(detector, view, given, detects=protocol == "sgdet")
            # Every two true boxes, with the person's pairs first.
            pairs = places[np.stack(np.triu_indices(len(places), 1), axis=1)]
            if protocol != "sgcls" or training:  # only in testing SGCls may any box be taken for the person
                pairs = pairs[: len(places[1:])]
        unions = union_features(view.maps, found.boxes, torch.as_tensor(pairs, device=found.boxes.device), view.scale)
    detections = Detections(
        features=found.features,
        union_features=unions,
        boxes=found.boxes,
        box_frame=torch.zeros(len(labels), dtype=torch.int64),
        labels=torch.tensor(labels),
        pairs=torch.tensor(pairs),
        object_scores=None if scores is None else torch.tensor(scores),
        detector_probs=found.probs,
    )
    return detections.to("cpu")


def _true_boxes(
    detector: "Detector", view: "View", given: Given, detects: bool
) -> tuple["Described", np.ndarray, np.ndarray]:
    """The boxes, their classes, and which of them stands for each true box."""
    if not detects:
        return detector.describe(view, torch.tensor(given.boxes)), given.labels, np.arange(len(given.boxes))
    found = detector.detect(view)
    labels, places = assign(found.boxes.cpu().numpy(), given.boxes, given.labels)
    # True boxes that the detector missed are added after its own.
    missed = places < 0
    places[missed] = len(labels) + np.arange(missed.sum())
    added = detector.describe(view, torch.tensor(given.boxes[missed]))
    both = found._replace(
        boxes=torch.cat([found.boxes, added.boxes]),
        features=torch.cat([found.features, added.features]),
        probs=torch.cat([found.probs, added.probs]),
    )
    return both, np.append(labels, given.labels[missed]), places


def in_sequence(frames: Iterable[Detections]) -> Detections:
    """Frames from `observe` as one video. The pairs of each frame's first person come before all others."""
    parts = []
    is_later = []
    box_count = 0
    for number, frame in enumerate(frames):
        renumbered = replace(frame, box_frame=frame.box_frame + number, pairs=frame.pairs + box_count)
        parts.append(renumbered.tensors())
        persons = frame.pairs[:, 0]
        is_later.append(persons != persons[:1])
        box_count += len(frame.boxes)
    video = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = torch.cat(is_later).argsort(stable=True)
    video["pairs"] = video["pairs"][order]
    video["union_features"] = video["union_features"][order]
    return Detections(**video)


def predict(model: STKET, scenes: Sequence[Scene]) -> list[Graph]:
    """Each scene's graph. In SGCls the model labels the boxes and pairs them; otherwise they come so."""
    videos = [_classified(model, scene) if model.config.protocol == "sgcls" else scene.as_given() for scene in scenes]
    out = model(videos)
    return [
        Graph(
            boxes=video.boxes.numpy(),
            box_frame=video.box_frame.numpy(),
            labels=video.labels.numpy(),
            pairs=video.pairs.numpy(),
            predicates=scores.numpy(),
            object_scores=None if video.object_scores is None else video.object_scores.numpy(),
        )
        for video, scores in zip(videos, out.scores.cpu().split(out.counts), strict=True)
    ]


def _classified(model: STKET, scene: Scene) -> Detections:
    logits = model.classifier([scene.detections])
    probs = logits[:, 1:].float().softmax(dim=1).cpu().numpy()
    labelled = label(probs, scene.detections.box_frame.numpy(), thin_duplicates=True)
    labels, scores, pairs = map(torch.from_numpy, labelled)
    # A held-out training video may have only its annotated pairs. Any other pair would be a miss, and is left out.
    known = scene.pair_rows()
    is_known = torch.tensor([frozenset(pair) in known for pair in pairs.tolist()], dtype=torch.bool)
    return replace(scene.with_pairs(pairs[is_known]), labels=labels, object_scores=scores)
