"""Every op, layer and model on inputs that nothing was tuned to: odd, tiny, huge, strided and in half precision."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch

from bench.suite import Case, Contest, Size, Suite
from bench.suites import block, dynamics, ragged, slot_attention, time_space, wide_modules
from statm_kernels.diagnostics.rivals import Workload

Maker = Callable[[str, torch.device, bool], Contest]  # from the dtype, as `Suite.contest`
FULL, BRAIN, HALF = "float32", "bfloat16", "float16"


def _of(contest: Callable, **case: object) -> Maker:
    return lambda dtype, device, compiled: contest(case | {"dtype": dtype}, device, compiled)


def _op(
    batch: int, slots: int, memory: int, heads: int, width: int, backward: bool = True, views: bool = False
) -> Maker:
    return _of(
        time_space.contest, **asdict(Workload(batch, slots, memory, heads, width, backward=backward, views=views))
    )


def _block(work: str, frames: int, batch: int, slots: int = 13, qkv: int = 72, mlp: int = 200) -> Maker:
    return _of(block.contest, work=work, frames=frames, batch=batch, slots=slots, qkv=qkv, mlp=mlp)


def _slots(batch: int, slots: int, positions: int, width: int) -> Maker:
    return _of(slot_attention.contest, batch=batch, slots=slots, positions=positions, width=width)


def _module(build: Callable, **sizes: object) -> Maker:
    return partial(wide_modules.contest, partial(build, **sizes))


# By part and input: the contest, and its dtypes.
CONTESTS: dict[tuple[str, str], tuple[Maker, tuple[str, ...]]] = {
    ("op", "13 slots, 3 heads of 18"): (_op(5, 13, 9, 3, 18), (FULL,)),
    ("op", "views, 15 slots, heads of 40"): (_op(48, 15, 10, 4, 40, views=True), (FULL, BRAIN, HALF)),
    ("op", "one slot, one frame"): (_op(1, 1, 1, 1, 16), (FULL,)),
    ("op", "17 slots, heads of 242"): (_op(12, 17, 15, 2, 242), (FULL,)),
    ("op", "64 slots, heads of 16"): (_op(16, 64, 12, 4, 16), (FULL,)),
    ("op", "batch 2,560, forward"): (_op(2560, 11, 6, 4, 32, backward=False), (FULL,)),
    ("op", "memory 1,280, forward"): (_op(4, 11, 1280, 4, 32, backward=False), (FULL,)),
    ("block", "step, 13 slots, heads of 18"): (_block("step", 1, 5), (FULL,)),
    ("block", "step, batch 48"): (_block("step", 1, 48, 15, 128, 256), (BRAIN,)),
    ("block", "step, batch 2,560"): (_block("step", 1, 2560, 11, 128, 256), (FULL,)),
    ("block", "training loop, 13 slots, heads of 18"): (_block("loop", 3, 20), (FULL, BRAIN)),
    ("block", "space then time, pre-norm"): (_module(wide_modules.block, fusion="st", norm="pre"), (FULL,)),
    ("block", "all-slot attention"): (_module(wide_modules.block, temporal="as"), (FULL,)),
    ("block", "TimeSpaceAttention alone"): (_module(wide_modules.attention), (FULL,)),
    ("slot attention", "13 slots, 196 x 50"): (_slots(5, 13, 196, 50), (FULL,)),
    ("slot attention", "15 slots, 1,024 x 64"): (_slots(48, 15, 1024, 64), (BRAIN,)),
    ("slot attention", "5 slots, 40,960 x 64"): (_slots(2, 5, 40_960, 64), (FULL,)),
    ("slot attention", "64 slots, 1,000 x 384"): (_slots(3, 64, 1000, 384), (FULL,)),
    ("ragged", "3 videos"): (_of(ragged.contest, layer="tkel 2", videos=3), (FULL, BRAIN)),
    ("ragged", "320 videos"): (_of(ragged.contest, layer="skel", videos=320), (FULL,)),
    ("dynamics", "batch 5, 13 slots"): (_of(dynamics.contest, batch=5, slots=13, steps=10), (FULL, BRAIN)),
    ("decoder", "48 pixels, 32 channels"): (_module(wide_modules.decoder, size=48, hidden=32), (FULL, BRAIN)),
    ("decoder", "40 pixels, 24 channels"): (_module(wide_modules.decoder, size=40, hidden=24), (FULL,)),
    ("model", "CLEVRER extractor"): (_module(wide_modules.extractor), (FULL,)),
    ("model", "STATM-STEVE, 64 pixels"): (_module(wide_modules.steve), (FULL,)),
    ("model", "Aloe"): (wide_modules.aloe, (FULL,)),
}


def cases(device: torch.device, size: Size) -> list[Case]:
    every = [
        {"part": part, "input": name, "dtype": dtype}
        for (part, name), (_, dtypes) in CONTESTS.items()
        for dtype in dtypes
    ]
    first_of_each = {case["part"]: case for case in reversed(every) if case["part"] != "model"}
    return {"toy": every[:1], "short": [*reversed(first_of_each.values())], "full": every}[size]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    found = CONTESTS[case["part"], case["input"]][0](case["dtype"], device, compiled)
    return Contest(found.calls, found.necessary_bytes, ungraphed=found.ungraphed)


SUITE = Suite(cases, contest, groups=("part",))
