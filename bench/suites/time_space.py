"""`time_space_attention` against einsum, SDPA and `torch.compile`."""

from dataclasses import asdict
from itertools import product

import torch

from bench.suite import Case, Contest, Size, Suite
from statm_kernels.diagnostics.rivals import Workload

BATCHES, SLOTS, MEMORIES, WIDTHS = (1, 32, 256), (7, 11, 24), (6, 24, 128), (32, 48, 64)
# A Latin square: every pair of values of any two settings occurs equally often.
SHAPES = [(BATCHES[b], SLOTS[n], MEMORIES[m], 4, WIDTHS[(b + n + m) % 3]) for b, n, m in product(range(3), repeat=3)]
_SHORT = (0, 2, 4, 6, 10, 12, 14, 16, 19, 21, 24, 26)


def cases(device: torch.device, size: Size) -> list[Case]:
    dtypes = ("float32", "bfloat16") if device.type == "cuda" else ("float32",)
    if size == "toy":
        calls = [((2, 3, 2, 2, 8), "float32", False)]
    elif size == "short":
        calls = [(SHAPES[shape], dtypes[i % len(dtypes)], i % 4 > 1) for i, shape in enumerate(_SHORT)]
    else:
        calls = list(product(SHAPES, dtypes, (False, True)))
    return [
        asdict(Workload(*shape, dtype, separate, backward))
        for shape, dtype, separate in calls
        for backward in (False, True)
    ]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    workload = Workload(**case)
    return Contest(workload.calls(device, compiled), workload.necessary_bytes, workload.ring_bytes)


SUITE = Suite(cases, contest, groups=("dtype", "backward"))
