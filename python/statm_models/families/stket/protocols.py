"""What each protocol takes from the detector, and how it gets from there to a scene graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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
    """One frame's detections, on the CPU. The detector runs in float32, as lower precision changes its choices."""
    from statm_models.families.stket.detector import union_features

    with torch._C._DisableAutocast():
        view, scores = detector(frame, short_side), None
        if protocol == "sgdet" and not training:
            found = detector.detect(view)
            boxes, probs = found.boxes.cpu().numpy(), found.probs.cpu().numpy()
            source, probs = merge_detections(boxes, probs, np.zeros(len(boxes), np.int64))
            labels, scores, pairs = label(probs, np.zeros(len(source), np.int64))
            found = type(found)(*(x[source] for x in found))
        else:
            assert given is not None
            found, labels, places = _true_boxes(detector, view, given, detects=protocol == "sgdet")
            # The person's pairs come first. In testing SGCls, any box may be taken for the person.
            pairs = places[np.stack(np.triu_indices(len(places), 1), axis=1)]
            pairs = pairs if protocol == "sgcls" and not training else pairs[: len(places[1:])]
        unions = union_features(view.maps, found.boxes, torch.as_tensor(pairs, device=found.boxes.device), view.scale)
    arrays: Any = np.zeros(len(labels), np.int64), labels, pairs, scores, found.probs
    return Detections(found.features, unions, found.boxes, *arrays).to("cpu")


def _true_boxes(
    detector: "Detector", view: "View", given: Given, detects: bool
) -> tuple["Described", np.ndarray, np.ndarray]:
    """The boxes, their classes, and which of them stands for each true box."""
    if not detects:
        return detector.describe(view, torch.tensor(given.boxes)), given.labels, np.arange(len(given.boxes))
    found = detector.detect(view)
    labels, places = assign(found.boxes.cpu().numpy(), given.boxes, given.labels)
    missed = places < 0
    places[missed] = len(labels) + np.arange(missed.sum())
    added = detector.describe(view, torch.tensor(given.boxes[missed]))
    return type(found)(*map(torch.cat, zip(found, added, strict=True))), np.append(labels, given.labels[missed]), places


def in_sequence(frames: Iterable[Detections]) -> Detections:
    """Frames from `observe` as one video. The pairs of each frame's first person come before all others."""
    parts, later, boxes = [], [], 0
    for number, frame in enumerate(frames):
        parts.append(replace(frame, box_frame=frame.box_frame + number, pairs=frame.pairs + boxes).tensors())
        later.append(frame.pairs[:, 0] != frame.pairs[:1, 0])
        boxes += len(frame.boxes)
    video = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = torch.cat(later).argsort(stable=True)
    return Detections(**video | {name: video[name][order] for name in ("pairs", "union_features")})


def predict(model: STKET, scenes: Sequence[Scene]) -> list[Graph]:
    """In SGCls the model labels the boxes and pairs them. Otherwise they come labelled and paired."""
    videos = [_classified(model, scene) if model.config.protocol == "sgcls" else scene.as_given() for scene in scenes]
    out = model(videos)
    graphs = []
    for video, scores in zip(videos, out.scores.cpu().split(out.counts), strict=True):
        boxes, frames, labels, pairs = (x.numpy() for x in (video.boxes, video.box_frame, video.labels, video.pairs))
        confidence = None if video.object_scores is None else video.object_scores.numpy()
        graphs.append(Graph(boxes, frames, labels, pairs, scores.numpy(), confidence))
    return graphs


def _classified(model: STKET, scene: Scene) -> Detections:
    probs = model.classifier([scene.detections])[:, 1:].float().softmax(dim=1).cpu().numpy()
    labels, scores, pairs = map(torch.from_numpy, label(probs, scene.detections.box_frame.numpy(), True))
    # A held-out training video may have only its annotated pairs. Any other pair would be a miss, and is left out.
    known = scene.pair_rows()
    pairs = pairs[torch.tensor([frozenset(pair) in known for pair in pairs.tolist()], dtype=torch.bool)]
    return replace(scene.with_pairs(pairs), labels=labels, object_scores=scores)
