"""What a benchmark suite gives the harness."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from statm_kernels.diagnostics.timing import Call

Case = dict[str, Any]
Size = Literal["toy", "short", "full"]


@dataclass(frozen=True)
class Contest:
    calls: dict[str, Call]  # "ours" and its rivals
    necessary_bytes: int = 0
    resident_bytes: int = 0  # the data that would have to stay in a cache for the cache to help
    flops: int = 0
    shown: str | None = None  # a slower form that is timed to be shown, with its "compiled " twin if there is one
    tracks_memory: bool = False
    ungraphed: tuple[str, ...] = ()  # calls that read the device, and so keep their eager time among graphs


@dataclass(frozen=True)
class Suite:
    cases: Callable[[torch.device, Size], list[Case]]
    contest: Callable[[Case, torch.device, bool], Contest]  # the flag: with the `torch.compile` rivals
    groups: tuple[str, ...]  # the keys of a case by which results are averaged
