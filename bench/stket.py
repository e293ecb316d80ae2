"""STKET on a video of 30 frames and 63 pairs, and its evaluator on a test split's worth: `python -m bench.stket`."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from statm_kernels.diagnostics.machine import default_device, environment
from statm_kernels.diagnostics.timing import Call, time_interleaved
from statm_models import Detections, create
from statm_models.families.stket.config import UNION_SIDE, STKETConfig
from statm_models.metrics.recall import Graph, Recall

TEST_VIDEOS, TEST_FRAMES = 1750, 33


def example_video(config: STKETConfig, objects: tuple[int, ...] = (3,) * 3 + (2,) * 27) -> tuple[Detections, Tensor]:
    """Random features, and targets. Frame t has the first `objects[t]` classes, so an object stays while it can."""
    labels = torch.cat([torch.arange(1, count + 2) for count in objects])
    frames, others = (labels == 1).cumsum(0) - 1, (labels > 1).nonzero()[:, 0]
    pairs, corners = torch.stack([others - labels[others] + 1, others], dim=1), 200 * torch.rand(len(labels), 2)
    unions = torch.randn(len(pairs), config.union_channels, UNION_SIDE, UNION_SIDE)
    boxes, features = torch.cat([corners, corners + 50], dim=1), torch.randn(len(labels), config.feature_dim)
    groups = [torch.eye(size)[torch.randint(size, (len(pairs),))] for size in config.predicates]
    probs = torch.randn(len(labels), config.object_classes - 1).softmax(1)
    return Detections(features, unions, boxes, frames, labels, pairs, detector_probs=probs), torch.cat(groups, dim=1)


class _Products(TorchDispatchMode):
    """Notes the (rows, inner, columns) of every matrix product, a convolution being one, and adds up FLOPs.

    torch's `FlopCounterMode` hooks every module, so it would count the path that a hooked model takes.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[tuple[int, int, int]] = []
        self.flops = 0

    def __torch_dispatch__(self, op: Any, types: Any, arguments: tuple = (), keywords: dict | None = None) -> Any:
        out, name = op(*arguments, **keywords or {}), op.overloadpacket.__name__
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*arguments, **keywords or {}, out_val=out)
        if name in ("mm", "addmm", "bmm"):
            self.shapes += [(*arguments[-2].shape[-2:], out.shape[-1])] * (len(out) if name == "bmm" else 1)
        elif name == "convolution":
            self.shapes.append((out[:, 0].numel(), arguments[1][0].numel(), out.shape[1]))
        return out


def bare_products(call: Call, device: torch.device) -> dict[str, Call]:
    """The same products and nothing else, each with weights of its own, by each library that torch has."""
    with _Products() as noted:
        call()
    inputs = {shape: torch.randn(shape[:2], device=device) for shape in Counter(noted.shapes)}
    factors = [(inputs[shape], torch.randn(shape[2], shape[1], device=device)) for shape in noted.shapes]
    libraries: dict[str, Callable] = {"torch": torch.nn.functional.linear}
    if device.type == "cpu":
        libraries["oneDNN"] = lambda x, weight: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return {name: lambda run=run: [run(*pair) for pair in factors] for name, run in libraries.items()}  # type: ignore[misc]


def gigaflop(call: Call) -> float:
    with _Products() as counter:
        call()
    return round(counter.flops / 1e9, 1)


def model_figures(device: torch.device) -> dict[str, Any]:
    model = create("stket").to(device).eval()
    video, targets = (x.to(device) for x in example_video(model.config))
    folded = model.folded()
    infer = torch.no_grad()(lambda: folded([video]))
    infer()
    timings = time_interleaved({"ours": infer} | bare_products(infer, device), device)
    seconds = {name: timing.seconds for name, timing in timings.items()}
    figures: dict[str, Any] = {"inference_gflop": gigaflop(infer), "inference_seconds": seconds}
    figures["share_of_product_rate"] = min(time for name, time in seconds.items() if name != "ours") / seconds["ours"]
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.stack(list(model.losses([video], [targets]).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5, foreach=True)
        optimizer.step()

    return figures | {"step_gflop": gigaflop(step), "step_seconds": time_interleaved({"": step}, device)[""].seconds}


def evaluator_seconds(predicted_objects: int) -> float:
    """For Action Genome's number of test frames, with two true objects in each."""
    config = STKETConfig(feature_dim=1, union_channels=1)
    video, targets = example_video(config, (predicted_objects,) * TEST_FRAMES)
    arrays = [x.numpy() for x in (video.boxes, video.box_frame, video.labels, video.pairs, targets)]
    whole, rng, recall = Graph(*arrays), np.random.default_rng(0), Recall()
    true = whole.labels[whole.pairs[:, 1]] < 4
    truth = whole._replace(pairs=whole.pairs[true], predicates=whole.predicates[true])
    scores = rng.random((TEST_VIDEOS, *targets.shape), np.float32)
    start = time.perf_counter()
    for each in scores:
        recall.add(
            truth,
            whole._replace(predicates=each, object_scores=rng.random(len(video.boxes))),
        )
    recall.summary()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.stket", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    device = parser.parse_args().device
    evaluator = {f"{count} pairs a frame": evaluator_seconds(count) for count in (2, 20)}
    print(
        json.dumps({"machine": environment(device), **model_figures(device), "evaluator_seconds": evaluator}, indent=1)
    )


if __name__ == "__main__":
    main()
