"""The stored results: a JSON line for each case."""

import json
from pathlib import Path
from typing import TypedDict

from bench.suite import Case


class Row(TypedDict, total=False):
    """One case's result. A failed case has `error` in place of the measurements."""

    case: Case
    error: str

    # Copied from the case's `Contest`.
    necessary_bytes: int
    resident_bytes: int
    flops: int
    shown: str | None
    tracks_memory: bool
    ungraphed: tuple[str, ...]

    # Measured. A mode is "eager" or "graph".
    microseconds: dict[str, dict[str, float]]  # by mode, then by the name of the call
    spread: dict[str, float]  # of our times, by mode
    peak_bytes: dict[str, int]  # by the name of the call, if `tracks_memory`

    # The same for every row of a run.
    machine: dict[str, str]
    compiled: bool  # whether the `torch.compile` rivals ran
    date: str
    copy_bytes_per_second: float
    matmul_flops_per_second: dict[str, float]  # by dtype
    cache_bytes: int | None  # a GPU's L2 cache


def read_rows(path: Path) -> list[Row]:
    """The complete rows of a results file, or none if it does not exist."""
    if not path.exists():
        return []
    # A last line with no newline was cut short by a kill.
    *complete_lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in complete_lines]
