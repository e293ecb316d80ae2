"""Every op, layer and model on inputs that nothing was tuned to: odd, tiny, huge, strided and in half precision."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import torch

from bench.suites import wide_modules
from statm_kernels import STATM
from statm_kernels.diagnostics.bench.suite import Case, Contest, ContestBuilder, Size, Suite
from statm_kernels.diagnostics.bench.suites import (
    block,
    decoder,
    dynamics,
    ragged,
    slot_attention,
    time_space,
    training_step,
)
from statm_kernels.diagnostics.rivals import Workload

# Builds a contest from the name of a dtype, the device, and whether to include the compiled rivals.
Builder = Callable[[str, torch.device, bool], Contest]


class Entry(NamedTuple):
    """One input, which is a case for each of its dtypes."""

    build: Builder
    dtypes: tuple[str, ...] = ("float32",)


def _case_of(contest: ContestBuilder, **case: object) -> Builder:
    """A case of another suite."""
    return lambda dtype, device, compiled: contest(case | {"dtype": dtype}, device, compiled)


def _op(
    batch: int, slots: int, memory: int, heads: int, head_dim: int, backward: bool = True, views: bool = False
) -> Builder:
    workload = Workload(batch, slots, memory, heads, head_dim, backward=backward, views=views)
    return _case_of(time_space.contest, **asdict(workload))


def _module(build: Callable[..., training_step.TrainingStep], *args: object, **sizes: object) -> Builder:
    return partial(training_step.contest, partial(build, *args, **sizes))


_block = partial(_case_of, block.contest, dim=128, heads=4, memory=24)
_slots = partial(_case_of, slot_attention.contest)
_ragged = partial(_case_of, ragged.contest, **ragged.HEADS)
_decoder = partial(_case_of, decoder.contest, batch=3, slots=9, dim=80)
_BOTH = ("float32", "bfloat16")

# By part, then by the description of the input.
ENTRIES: dict[str, dict[str, Entry]] = {
    "op": {
        "13 slots, 3 heads of 18": Entry(_op(batch=5, slots=13, memory=9, heads=3, head_dim=18)),
        "views, 15 slots, heads of 40": Entry(
            _op(batch=48, slots=15, memory=10, heads=4, head_dim=40, views=True), (*_BOTH, "float16")
        ),
        "one slot, one frame": Entry(_op(batch=1, slots=1, memory=1, heads=1, head_dim=16)),
        "17 slots, heads of 242": Entry(_op(batch=12, slots=17, memory=15, heads=2, head_dim=242)),
        "64 slots, heads of 16": Entry(_op(batch=16, slots=64, memory=12, heads=4, head_dim=16)),
        "batch 2,560, forward": Entry(_op(batch=2560, slots=11, memory=6, heads=4, head_dim=32, backward=False)),
        "memory 1,280, forward": Entry(_op(batch=4, slots=11, memory=1280, heads=4, head_dim=32, backward=False)),
    },
    "block": {
        "step, 13 slots, heads of 18": Entry(_block(work="step", frames=1, batch=5, slots=13, qkv=72, mlp=200)),
        "step, batch 48": Entry(_block(work="step", frames=1, batch=48, slots=15, qkv=128, mlp=256), ("bfloat16",)),
        "step, batch 2,560": Entry(_block(work="step", frames=1, batch=2560, slots=11, qkv=128, mlp=256)),
        "training loop, 13 slots, heads of 18": Entry(
            _block(work="loop", frames=3, batch=20, slots=13, qkv=72, mlp=200), _BOTH
        ),
        "space then time, pre-norm": Entry(_module(wide_modules.block, partial(STATM, fusion="st", norm="pre"))),
        "all-slot attention": Entry(_module(wide_modules.block, partial(STATM, temporal="as"))),
        "TimeSpaceAttention alone": Entry(_module(wide_modules.attention)),
    },
    "slot attention": {
        "13 slots, 196 x 50": Entry(_slots(batch=5, slots=13, positions=196, width=50)),
        "15 slots, 1,024 x 64": Entry(_slots(batch=48, slots=15, positions=1024, width=64), ("bfloat16",)),
        "5 slots, 40,960 x 64": Entry(_slots(batch=2, slots=5, positions=40_960, width=64)),
        "64 slots, 1,000 x 384": Entry(_slots(batch=3, slots=64, positions=1000, width=384)),
    },
    "ragged": {
        "3 videos": Entry(_ragged(layer="tkel 2", videos=3), _BOTH),
        "320 videos": Entry(_ragged(layer="skel", videos=320)),
    },
    "dynamics": {
        "batch 5, 13 slots": Entry(_case_of(dynamics.contest, batch=5, slots=13, steps=10), _BOTH),
    },
    "decoder": {
        "48 pixels, 32 channels": Entry(_decoder(image_size=48, hidden=32), _BOTH),
        "40 pixels, 24 channels": Entry(_decoder(image_size=40, hidden=24)),
    },
    "model": {
        "CLEVRER extractor": Entry(_module(wide_modules.extractor, examples=2, frames=2)),
        "STATM-STEVE, 64 pixels": Entry(
            _module(wide_modules.steve, examples=2, frames=2, size=64, decoder_blocks=2, dropout=0.0)
        ),
        "Aloe": Entry(partial(wide_modules.aloe, examples=6, frames=25, layers=3)),
    },
}


def _cases_of(part: str, device: torch.device) -> list[Case]:
    """On a GPU, each float32 case is followed by the same in TF32."""
    variants = {"float32": ("float32", "tf32")} if device.type == "cuda" else {}
    return [
        {"part": part, "input": description, "dtype": dtype}
        for description, entry in ENTRIES[part].items()
        for listed in entry.dtypes
        for dtype in variants.get(listed, (listed,))
    ]


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size. A short one has the first of each part, without the whole models."""
    if size in ("toy", "quick"):
        return _cases_of("op", device)[:1]
    if size == "short":
        return [_cases_of(part, device)[0] for part in ENTRIES if part != "model"]
    return [case for part in ENTRIES for case in _cases_of(part, device)]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The entry's contest, cut down to what all parts have, so that they share one table."""
    entry = ENTRIES[case["part"]][case["input"]]
    full = entry.build(case["dtype"], device, compiled)
    return Contest(full.calls, necessary_bytes=full.necessary_bytes, ungraphed=full.ungraphed)


SUITE = Suite(cases, contest, groups=("part",))
