"""Where a whole model's speed-up on a CPU comes from, each form adding one saving: `python -m bench.savings`."""

import json
from unittest.mock import patch

import torch

from bench.suites.model import contest
from statm_kernels.diagnostics.machine import environment
from statm_kernels.diagnostics.timing import time_interleaved

CPU = torch.device("cpu")


def seconds(work: str) -> dict[str, float]:
    """The time of each form of the small model, for "training" or "inference"."""
    case = {"model": "small", "work": work, "batch": 4, "dtype": "float32"}
    calls = contest(case | {"slots": "all"}, CPU, True).calls
    ours = calls.pop("ours")
    without_winograd = patch("statm_kernels.ops.convolution.op._suits_winograd", lambda *_: False)
    calls["on oneDNN"] = without_winograd(ours)
    calls["with Winograd"] = ours
    calls["with MOVi's counts"] = contest(case | {"slots": "movi"}, CPU, False).calls["ours"]
    return {name: timing.seconds for name, timing in time_interleaved(calls, CPU, seconds=0.5).items()}


if __name__ == "__main__":
    print(json.dumps({"machine": environment(CPU)} | {work: seconds(work) for work in ("training", "inference")}))
