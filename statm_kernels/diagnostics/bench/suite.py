"""What a benchmark suite gives the harness."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from statm_kernels.diagnostics.timing import Call

# The settings of one measurement, as its JSON row stores them. Each suite has its own keys, and all have "dtype".
Case = dict[str, Any]
# "toy" is for tests, "quick" is one usual shape, and "short" is what `make gpu-check` has time for.
Size = Literal["toy", "quick", "short", "full"]


@dataclass(frozen=True)
class Contest:
    """The calls that are timed against each other for one case, and the work that they do."""

    calls: dict[str, Call]  # "ours" and its rivals, by name
    necessary_bytes: int = 0  # the least that any form must read and write
    resident_bytes: int = 0  # the data that would have to stay in a cache for the cache to help
    flops: int = 0
    shown: str | None = None  # a slower form, reported beside the rivals with its "compiled " twin if there is one
    ungraphed: tuple[str, ...] = ()  # calls that sync with the GPU, and so cannot be captured in a CUDA graph


# Builds a case's contest on a device. The flag says whether to include the `torch.compile` rivals.
ContestBuilder = Callable[[Case, torch.device, bool], Contest]


@dataclass(frozen=True)
class Suite:
    """A list of cases, and how to build the contest for each."""

    cases: Callable[[torch.device, Size], list[Case]]
    contest: ContestBuilder
    groups: tuple[str, ...]  # the keys of a case by which results are averaged
    sizes: Mapping[str, str] = field(default_factory=dict)  # the keys that users may set, by their option's name


def dtypes_for(device: torch.device, size: Size) -> tuple[str, ...]:
    """The names of the dtypes to measure. The harness runs a "tf32" case as float32, with TF32 on for every form."""
    if device.type != "cuda":
        return ("float32",)
    return {
        "toy": ("tf32",),
        "quick": ("bfloat16",),
        "short": ("tf32", "bfloat16"),
        "full": ("float32", "tf32", "bfloat16"),
    }[size]
