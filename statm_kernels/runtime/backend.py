"""Which implementation runs an op."""

import functools
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

BACKENDS = ("reference", "triton", "cpp")
_FASTEST = {"cpu": "cpp", "cuda": "triton"}

# Process-wide, like torch's `sdpa_kernel`: a checkpoint is replayed on autograd's thread, and must choose alike.
requested = "auto"
_announced: set[str] = set()


class FallbackWarning(UserWarning):
    """An op ran on the plain PyTorch reference, which is slower, where a fused kernel was expected."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op on "reference", "triton" or "cpp". What that backend cannot compute raises."""
    global requested
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    previous, requested = requested, name
    try:
        yield
    finally:
        requested = previous


def choose(wanted: str, device: torch.device, obstacle: str | None = None) -> str:
    """The backend for a call on `device`. `obstacle` names what the fused kernels cannot do about that call."""
    name = _FASTEST.get(device.type, "reference") if wanted == "auto" else wanted
    if name == "reference":
        return name
    obstacle = obstacle or _unavailable(name, device)
    if obstacle is None:
        return name
    if wanted != "auto":
        raise NotImplementedError(f"the {name} backend cannot run this call: {obstacle}")
    announce_fallback(obstacle)
    return "reference"


def announce_fallback(obstacle: str) -> None:
    if obstacle not in _announced:
        _announced.add(obstacle)
        warnings.warn(f"statm_kernels is using its slower PyTorch reference: {obstacle}", FallbackWarning, stacklevel=2)


@functools.cache
def _unavailable(name: str, device: torch.device) -> str | None:
    try:
        module = importlib.import_module("statm_kernels._cpu" if name == "cpp" else "triton")
    except ImportError as error:
        if name == "cpp":
            remedy = "which slows every op, layer and model on a CPU; install g++, and then this package again"
            return f"the C++ kernels are not built ({error}), {remedy}"
        return f"Triton is not installed ({error})"
    if name == "cpp":
        return None if device.type == "cpu" else f"the C++ kernels take CPU tensors, not {device.type}"
    if module.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return f"the Triton kernels take CUDA tensors, not {device.type}, unless TRITON_INTERPRET=1 is set"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA card of compute capability 8.0 or newer"
    return None
