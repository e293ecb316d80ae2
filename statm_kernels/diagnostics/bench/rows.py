"""The stored results: a JSON line for each case."""

import json
from pathlib import Path
from typing import TypedDict

from statm_kernels.diagnostics.bench.suite import Case


class Row(TypedDict, total=False):
    """One case's result. A failed case has `error` in place of the measurements."""

    case: Case
    error: str

    # Copied from the case's `Contest`.
    necessary_bytes: int
    resident_bytes: int
    flops: int
    shown: str | None
    ungraphed: tuple[str, ...]

    # Measured. A mode is "eager" or "graph".
    microseconds: dict[str, dict[str, float]]  # by mode, then by the name of the call
    spread: dict[str, float]  # of our times, by mode
    peak_bytes: dict[str, int]  # by the name of the call

    # The same for every row of a run.
    machine: dict[str, str]
    compiled: bool  # whether the `torch.compile` rivals ran
    date: str
    copy_bytes_per_second: float  # but a CPU's cases beyond the cache have their own
    matmul_flops_per_second: dict[str, float]  # by dtype
    cache_bytes: int | None  # the device's last cache


def read_rows(path: Path) -> list[Row]:
    """The complete rows of a results file, or none if it does not exist."""
    if not path.exists():
        return []
    # A last line with no newline was cut short by a kill.
    *complete_lines, _ = path.read_text().split("\n")
    try:
        rows = [json.loads(line) for line in complete_lines]
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged ({error}); choose another folder") from None
    if not all(isinstance(row, dict) and {"case", "machine", "compiled"} <= row.keys() for row in rows):
        raise ValueError(f"{path} holds something other than benchmark results; choose another folder")
    return rows


def append_row(path: Path, row: Row) -> None:
    """Add a line to a results file."""
    with path.open("a") as file:
        file.truncate(path.read_bytes().rfind(b"\n") + 1)  # drops a line that a kill cut short
        print(json.dumps(row), file=file)
