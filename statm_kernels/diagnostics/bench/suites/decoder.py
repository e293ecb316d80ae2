"""`BroadcastDecoder`'s loss and its gradients, against the plain form that calls every layer."""

from functools import partial

import torch
from torch import Tensor

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.bench.suites import training_step
from statm_kernels.diagnostics.bench.suites.training_step import TrainingStep
from statm_kernels.layers.broadcast_decoder import BroadcastDecoder

_SAVI = {"batch": 6, "slots": 11, "dim": 128, "image_size": 64, "hidden": 64}  # the batch is of frames
_TOY = {"batch": 1, "slots": 2, "dim": 8, "image_size": 8, "hidden": 8}


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size."""
    many_frames = 96 if device.type == "cuda" else 12
    shapes = {
        "toy": [_TOY],
        "quick": [_SAVI | {"batch": 2}],
        "short": [_SAVI],
        "full": [_SAVI, _SAVI | {"batch": many_frames, "slots": 7}],
    }[size]
    return [shape | {"dtype": dtype} for shape in shapes for dtype in dtypes_for(device, size)]


def _loss(layer: BroadcastDecoder, slots: Tensor, target: Tensor) -> Tensor:
    total, _ = layer.squared_error(slots, target)
    return total


def _step(case: Case) -> TrainingStep:
    side = case["image_size"]
    slots = torch.randn(case["batch"], case["slots"], case["dim"])
    target = torch.rand(case["batch"], 3, side, side)
    return TrainingStep(BroadcastDecoder(case["dim"], side, hidden=case["hidden"]), _loss, [slots, target])


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The decoder on our backend and on the reference. A half-precision case runs under autocast."""
    return training_step.contest(partial(_step, case), case["dtype"], device, compiled)


SUITE = Suite(cases, contest, groups=("dtype",), sizes={name: name for name in _SAVI})
