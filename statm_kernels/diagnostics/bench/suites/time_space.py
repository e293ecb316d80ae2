"""`time_space_attention` against einsum, SDPA and `torch.compile`."""

from dataclasses import asdict, replace
from itertools import product

import torch

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.rivals import Workload

BATCHES = (1, 32, 256)
SLOTS = (7, 11, 24)
MEMORIES = (6, 24, 128)
HEAD_DIMS = (32, 48, 64)
# A Latin square: every pair of values of any two settings occurs equally often.
SHAPES = [
    Workload(BATCHES[b], SLOTS[n], MEMORIES[m], heads=4, width=HEAD_DIMS[(b + n + m) % 3])
    for b, n, m in product(range(3), repeat=3)
]
_SHORT_SHAPES = [SHAPES[index] for index in (0, 2, 4, 6, 10, 12, 14, 16, 19, 21, 24, 26)]


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size, each forward and then with backward."""
    dtypes = dtypes_for(device, "full")
    if size == "quick":
        workloads = [Workload(batch=32, slots=11, memory=24, heads=4, width=32, dtype=dtypes[-1])]
    elif size == "toy":
        workloads = [Workload(batch=2, slots=3, memory=2, heads=2, width=8)]
    elif size == "short":  # the shapes take turns at the dtypes, and at `separate`
        workloads = [
            replace(shape, dtype=dtypes[turn % len(dtypes)], separate=turn % 4 > 1)
            for turn, shape in enumerate(_SHORT_SHAPES)
        ]
    else:
        workloads = [
            replace(shape, dtype=dtype, separate=separate)
            for shape, dtype, separate in product(SHAPES, dtypes, (False, True))
        ]
    return [asdict(replace(workload, backward=backward)) for workload in workloads for backward in (False, True)]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The op and its rivals, on a full ring."""
    workload = Workload(**case)
    calls = workload.calls(device, compiled)
    return Contest(calls, necessary_bytes=workload.necessary_bytes, resident_bytes=workload.ring_bytes)


SUITE = Suite(
    cases,
    contest,
    groups=("dtype", "backward"),
    sizes={"batch": "batch", "slots": "slots", "memory": "memory", "heads": "heads", "head_dim": "width"},
)
