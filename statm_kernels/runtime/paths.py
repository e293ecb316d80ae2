"""Says which path ran: to `explain`, and by name to torch's profiler.

A layer with more than one path calls `note` where it chooses. Ops report themselves. Nothing is recorded while
torch.compile traces, so that explaining a compiled model does not compile it again.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from statm_kernels.runtime import compat


class Note(NamedTuple):
    """One choice of a layer, or one call of an op."""

    layer: nn.Module | None  # None for an op
    path: str  # or the op's name and backend
    reason: str | None  # what kept the call off a faster path
    callers: tuple[nn.Module, ...]  # the modules whose methods were running, the innermost first


# None outside `recording`. Process-wide, since a checkpoint is replayed on autograd's thread.
notes: list[Note] | None = None


@contextmanager
def recording(into: list[Note] | None) -> Iterator[None]:
    """A context that appends the notes to a list."""
    global notes
    outer = notes
    notes = into
    try:
        yield
    finally:
        notes = outer


def unrecorded() -> AbstractContextManager[None]:
    """A context for calls that the user did not make, such as a kernel's check."""
    return recording(into=None)


def is_recording() -> bool:
    """Whether it is worth working out a reason."""
    return not torch.compiler.is_compiling() and notes is not None


def note(layer: nn.Module | None, path: str, reason: str | None = None) -> None:
    """Say that `layer` takes `path` in this call and, unless that is its fastest, why."""
    if is_recording():
        assert notes is not None
        notes.append(Note(layer, path, reason, _running_modules()))


def note_for_caller(path: str, reason: str | None = None) -> None:
    """`note`, for the layer whose method is running."""
    if is_recording():
        note(_running_modules()[0], path, reason)


def is_watched() -> bool:
    """Whether kernels have to run within `running`, which takes longer than a small one. For eager calls only."""
    return notes is not None or compat.is_profiling()


@contextmanager
def running(op_name: str, backend_name: str) -> Iterator[None]:
    """A context around the kernels of an op."""
    note(None, f"{op_name} on {backend_name}")
    with torch.profiler.record_function(f"statm::{op_name}[{backend_name}]"):
        yield


def if_watched(op_name: str, backend_name: str) -> AbstractContextManager[None]:
    """`running`, for kernels that take long enough to afford an idle context."""
    return running(op_name, backend_name) if is_watched() else nullcontext()


def _running_modules() -> tuple[nn.Module, ...]:
    """From the call stack. Hooks would tell the same, but a hooked layer leaves its fast path."""
    modules = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(module := frame.f_locals.get("self"), nn.Module):
            modules.append(module)
        frame = frame.f_back
    return tuple(modules)
