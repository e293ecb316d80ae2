"""STKET on a video of 30 frames and 63 pairs, and its evaluator on a test split's worth: `python -m bench.stket`."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from statm_kernels.diagnostics.machine import default_device, environment
from statm_kernels.diagnostics.timing import Call, time_interleaved
from statm_kernels.runtime import compat
from statm_kernels.runtime.precision import float32_math
from statm_models import Detections, create
from statm_models.families.stket.config import UNION_SIDE, STKETConfig
from statm_models.metrics.recall import Graph, Recall

# The size of Action Genome's test split.
TEST_VIDEOS = 1750
TEST_FRAMES = 33
PERSON = 1  # its label

Linear = Callable[[Tensor, Tensor], Tensor]  # (x, weight) -> x @ weight.T


def example_video(config: STKETConfig, objects: tuple[int, ...] = (3,) * 3 + (2,) * 27) -> tuple[Detections, Tensor]:
    """Random detections, and their multi-hot targets [pairs, predicates].

    Frame t has the person and the first `objects[t]` other classes, so an object stays while it can.
    """
    labels = torch.cat([torch.arange(PERSON, PERSON + count + 1) for count in objects])
    box_frame = (labels == PERSON).cumsum(0) - 1
    object_boxes = (labels != PERSON).nonzero()[:, 0]
    person_boxes = object_boxes - (labels[object_boxes] - PERSON)
    pairs = torch.stack([person_boxes, object_boxes], dim=1)
    corners = 200 * torch.rand(len(labels), 2)
    boxes = torch.cat([corners, corners + 50], dim=1)
    unions = torch.randn(len(pairs), config.union_channels, UNION_SIDE, UNION_SIDE)
    features = torch.randn(len(labels), config.feature_dim)
    one_hot = [torch.eye(size)[torch.randint(size, (len(pairs),))] for size in config.predicates]
    probs = torch.randn(len(labels), config.object_classes - 1).softmax(1)
    video = Detections(features, unions, boxes, box_frame, labels, pairs, detector_probs=probs)
    return video, torch.cat(one_hot, dim=1)


class _MatmulShape(NamedTuple):
    rows: int
    inner: int
    columns: int


class _MatmulRecorder(compat.dispatch_mode_class()):  # type: ignore[misc]
    """Records the shape of every matmul, a convolution being one, and adds up FLOPs.

    torch's `FlopCounterMode` hooks every module, so it would count the path that a hooked model takes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[_MatmulShape] = []
        self.flops = 0

    def __torch_dispatch__(self, op: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        out = op(*args, **kwargs)
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=out)
        name = op.overloadpacket.__name__
        if name in ("mm", "addmm", "bmm"):
            *_, left, right = args
            shape = _MatmulShape(rows=left.shape[-2], inner=left.shape[-1], columns=right.shape[-1])
            self.shapes += [shape] * (len(out) if name == "bmm" else 1)
        elif name == "convolution":
            _, weight, *_ = args
            self.shapes.append(_MatmulShape(rows=out[:, 0].numel(), inner=weight[0].numel(), columns=len(weight)))
        return out


def bare_matmuls(call: Call, device: torch.device) -> dict[str, Call]:
    """The matmuls of `call` and nothing else, each with weights of its own, by each library that torch has."""
    with _MatmulRecorder() as recorder:
        call()
    inputs = {shape: torch.randn(shape.rows, shape.inner, device=device) for shape in dict.fromkeys(recorder.shapes)}
    operands = [(inputs[shape], torch.randn(shape.columns, shape.inner, device=device)) for shape in recorder.shapes]

    def run_all(linear: Linear) -> list[Tensor]:
        return [linear(x, weight) for x, weight in operands]

    libraries: dict[str, Linear] = {"torch": torch.nn.functional.linear}
    if device.type == "cpu" and (onednn := compat.onednn_linear()):
        libraries["oneDNN"] = onednn
    return {name: partial(run_all, linear) for name, linear in libraries.items()}


def gigaflop(call: Call) -> float:
    """The arithmetic of one `call`, in GFLOP."""
    with _MatmulRecorder() as recorder:
        call()
    return round(recorder.flops / 1e9, 1)


@float32_math(tf32=False)
def model_figures(device: torch.device) -> dict[str, object]:
    """The arithmetic and the time of inference and of a training step, on the example video."""
    model = create("stket").to(device).eval()
    video, targets = example_video(model.config)
    video = video.to(device)
    targets = targets.to(device)
    folded = model.folded()

    @torch.no_grad()
    def infer() -> object:
        return folded([video])

    infer()
    timings = time_interleaved({"ours": infer} | bare_matmuls(infer, device), device)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    matmul_seconds = min(seconds[name] for name in seconds if name != "ours")
    figures: dict[str, object] = {
        "inference_gflop": gigaflop(infer),
        "inference_seconds": seconds,
        "share_of_matmul_rate": matmul_seconds / seconds["ours"],
    }
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.stack(list(model.losses([video], [targets]).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=5, foreach=True)
        optimizer.step()

    figures["step_gflop"] = gigaflop(step)
    figures["step_seconds"] = time_interleaved({"step": step}, device)["step"].seconds
    return figures


def evaluator_seconds(predicted_objects: int) -> float:
    """The time to score as many frames as Action Genome's test split has, with two true objects in each."""
    config = STKETConfig(feature_dim=1, union_channels=1)
    video, targets = example_video(config, (predicted_objects,) * TEST_FRAMES)
    predicted = Graph(*(x.numpy() for x in (video.boxes, video.box_frame, video.labels, video.pairs, targets)))
    object_labels = predicted.labels[predicted.pairs[:, 1]]
    is_true = object_labels <= PERSON + 2
    truth = predicted._replace(pairs=predicted.pairs[is_true], predicates=predicted.predicates[is_true])
    rng = np.random.default_rng(0)
    all_scores = rng.random((TEST_VIDEOS, *targets.shape), np.float32)
    recall = Recall()
    start = time.perf_counter()
    for scores in all_scores:
        recall.add(truth, predicted._replace(predicates=scores, object_scores=rng.random(len(video.boxes))))
    recall.summary()
    return time.perf_counter() - start


def main() -> None:
    """Print all the figures as JSON."""
    parser = argparse.ArgumentParser(prog="python -m bench.stket", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    device = parser.parse_args().device
    evaluator = {f"{count} pairs a frame": evaluator_seconds(count) for count in (2, 20)}
    print(
        json.dumps({"machine": environment(device), **model_figures(device), "evaluator_seconds": evaluator}, indent=1)
    )


if __name__ == "__main__":
    main()
