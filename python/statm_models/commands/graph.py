"""`scene_graphs`: from a video to its scene graphs, as JSON and as pictures."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from statm_kernels.toolkit import expect_choice
from statm_models.commands.load import load_kind
from statm_models.commands.overrides import Overrides
from statm_models.data.video import Frame, count_frames, iter_frames
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.detector_file import load_detector
from statm_models.families.stket.drawing import drawn
from statm_models.families.stket.folding import folded_if_unmodified
from statm_models.families.stket.given_boxes import expect_boxes_in_video, read_boxes
from statm_models.families.stket.model import STKET
from statm_models.families.stket.protocols import Given, in_sequence, observe, predict
from statm_models.families.stket.scene import Scene
from statm_models.families.stket.scenes import expect_detector_fits
from statm_models.metrics.recall import CONSTRAINTS, Graph, candidates
from statm_models.util.devices import device_named, inference
from statm_models.util.files import atomic, existing, expect_free
from statm_models.util.progress import with_progress

FORMAT_VERSION = 1
# About that of Action Genome's annotated frames.
DEFAULT_FPS = 1.0
_CHUNK_FRAMES = 64
# Among the groups of predicates: attention, spatial and contact.
_SPATIAL_GROUP = 1


def scene_graphs(
    checkpoint: str | os.PathLike[str],
    video: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    detector: str | os.PathLike[str],
    boxes: str | os.PathLike[str] | None = None,
    fps: float | None = None,
    constraint: str = "with",
    device: str | None = None,
    precision: str = "float32",
    overrides: Overrides | None = None,
) -> dict[str, Any]:
    """Write `graphs.json`, and a picture of each sampled frame, into the new folder `out`. Returns a summary.

    Args:
        boxes: for PredCls and SGCls, a JSON list of {"frame", "box", "label"}. Only its frames are used.
        fps: at most so many frames a second are used. By default one, or all that have `boxes`. A folder of frames has
            no times, so it is used whole and takes no `fps`.
        constraint: which predicates of a pair are kept: "with", "semi" or "no".
    """
    expect_choice("constraint", constraint, CONSTRAINTS)
    if fps is not None and not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, got {fps}")
    target = device_named(device)
    folder = Path(out or f"{existing(video).resolve().stem}-graphs")
    model = load_kind(checkpoint, STKET, overrides)
    config = model.config
    expect_detector_fits(config)
    if boxes is None and config.protocol != "sgdet":
        raise ValueError(f"{config.protocol} needs the frames' boxes as a JSON file; only sgdet finds them by itself")
    if boxes is not None and config.protocol == "sgdet":
        raise ValueError("sgdet finds its own boxes; choose the protocol predcls or sgcls to use yours")
    if fps is not None and next(iter_frames(video)).seconds is None:
        raise ValueError(f"fps has no effect on {video}, whose frames have no times; leave it out to use them all")
    expect_free(folder)
    given = None if boxes is None else read_boxes(Path(boxes), config)
    if given is not None:
        expect_boxes_in_video(given, video)
    sampled = _sampled(video, given, fps or (None if given else DEFAULT_FPS))
    faster_rcnn = load_detector(detector).to(target)
    model = folded_if_unmodified(model.to(target))
    with atomic(folder) as partial, inference(target, precision):
        (partial / "frames").mkdir(parents=True)
        graphs: list[dict[str, Any]] = []
        context: list[Detections] = []
        while chunk := list(islice(sampled, max(_CHUNK_FRAMES, config.window))):
            seen = context + [
                observe(
                    faster_rcnn,
                    frame.pixels,
                    given[number] if given else None,
                    config.protocol,
                    training=False,
                    short_side=config.short_side,
                )
                for number, frame in chunk
            ]
            (graph,) = predict(model, [Scene(in_sequence(seen))])
            for place, (number, frame) in enumerate(chunk, len(context)):
                graphs.append(
                    {"frame": number, "seconds": frame.seconds} | _described(graph, place, constraint, config)
                )
                drawn(frame.pixels, graphs[-1]).save(partial / "frames" / f"{number:06}.png", compress_level=1)
            # A chain steps back up to two frames at a time, and its oldest member needs the frames before it.
            context = seen[-2 * config.window - 2 :]
        header = {"format_version": FORMAT_VERSION, "protocol": config.protocol, "constraint": constraint}
        (partial / "graphs.json").write_text(json.dumps(header | {"frames": graphs}, indent=1))
    relations = sum(len(each["relations"]) for each in graphs)
    return {"folder": str(folder), **header, "frames": len(graphs), "relations": relations}


def _sampled(
    video: str | os.PathLike[str], given: Mapping[int, Given] | None, fps: float | None
) -> Iterator[tuple[int, Frame]]:
    """The first frame in each period of 1 / `fps` seconds, with its number. With boxes, only of their frames."""
    start = None
    last_period = -1
    for number, frame in enumerate(with_progress(iter_frames(video), "Reading the video", count_frames(video))):
        if given is None or number in given:
            if fps is not None and frame.seconds is not None:
                start = frame.seconds if start is None else start
                period = math.floor((frame.seconds - start) * fps + 1e-3)
                if period <= last_period:
                    continue
                last_period = period
            yield number, frame


def _described(graph: Graph, frame: int, constraint: str, config: STKETConfig) -> dict[str, Any]:
    """One frame's JSON. Relations name their two objects by their place in the frame's list. The best come first."""
    boxes = np.flatnonzero(graph.box_frame == frame)
    rows = graph.pair_frame == frame
    confidence = np.ones(len(graph.boxes)) if graph.object_scores is None else graph.object_scores
    shares, allowed = candidates(graph._replace(predicates=graph.predicates[rows]), config.predicates)
    objects = [
        {"label": config.class_labels[graph.labels[i]], "box": graph.boxes[i].tolist(), "score": float(confidence[i])}
        for i in boxes
    ]
    relations = []
    for row, predicate in np.argwhere(allowed[CONSTRAINTS.index(constraint)]):
        pair = graph.pairs[rows][row]
        group = int(np.cumsum(config.predicates).searchsorted(predicate, "right"))
        person, other = boxes.searchsorted(pair).tolist()
        # A spatial predicate says where the object is, as in "the cup is in front of the person".
        subject, target = (other, person) if group == _SPATIAL_GROUP else (person, other)
        ends = {"subject": subject, "object": target}
        score = float(shares[row, predicate] * confidence[pair].prod())
        relations.append(ends | {"predicate": config.predicate_labels[predicate], "score": score, "person": person})
    return {"objects": objects, "relations": sorted(relations, key=lambda each: -each["score"])}
