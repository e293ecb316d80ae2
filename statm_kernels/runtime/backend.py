"""Which implementation runs an op.

`select_backend` alone decides. Layers don't ask which backend is in use: they ask `shortcuts_allowed` or
`runs_cpu_kernels`.
"""

import functools
import importlib
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor, nn

from statm_kernels.runtime import compat

KERNEL_BACKENDS = ("triton", "cpp")
BACKENDS = ("reference", *KERNEL_BACKENDS)
_DEFAULT_BY_DEVICE = {"cpu": "cpp", "cuda": "triton"}
# Reasons for a slower path that several layers give.
PUBLIC_API_ONLY = f"only the public API of torch is in use: {compat.PUBLIC_API_REASON}"
REFERENCE_CHOSEN = 'use_backend("reference") is in force'
TRACED = "the call is on a tensor subclass, or under a tracer, a dispatch mode or a torch.func transform"

# Process-wide, like torch's `sdpa_kernel`: a checkpoint is replayed on autograd's thread, and must choose alike.
requested = "auto"
_announced: set[str] = set()


class FallbackWarning(UserWarning):
    """An op or a layer ran in a slower form, such as the plain PyTorch reference, where a fused kernel was expected."""


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """A context in which every op, in the whole process, runs on the backend `name`.

    With "reference", every op is plain PyTorch, and layers take no shortcut that lacks second derivatives.

    With "triton" or "cpp", every op that has kernels for that backend runs them. A call that they cannot compute
    raises, where by default it would run the reference with a `FallbackWarning`.

    An op with no kernel for that backend runs its reference, without a warning. Ops that only stand in for torch's
    own, such as a linear layer or a convolution, have a kernel just for the calls in which it is faster than torch.
    (By default they also leave a build without vector instructions or OpenMP to torch; "cpp" runs it all the same.)
    """
    global requested
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    previous = requested
    requested = name
    try:
        yield
    finally:
        requested = previous


def select_backend(
    device: torch.device,
    unsupported_reason: str | None = None,
    *,
    kernels: Collection[str] = KERNEL_BACKENDS,
    request: str | None = None,
) -> str:
    """The backend that runs a call on `device`, by the rules of `use_backend`: "reference", "triton" or "cpp".

    Args:
        unsupported_reason: what in this call the kernels cannot compute, if anything.
        kernels: the backends for which the op has a kernel.
        request: "auto" or a backend's name, as a traced graph recorded it. By default, what `use_backend` has set.
    """
    request = request or requested
    name = _DEFAULT_BY_DEVICE.get(device.type, "reference") if request == "auto" else request
    if name not in kernels:
        if name not in BACKENDS:
            raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
        return "reference"
    reason = unsupported_reason or _unavailable_reason(name, device)
    if reason is None:
        return name
    fall_back(reason, request)
    return "reference"


def fall_back(reason: str, request: str | None = None) -> None:
    """Warn that the reference will run a call, or raise if a backend was chosen by name; see `select_backend`."""
    request = request or requested
    if request in KERNEL_BACKENDS:
        raise NotImplementedError(f"the {request} backend cannot run this call: {reason}")
    announce_fallback(reason)


def reference_reason(device: torch.device) -> str | None:
    """Why every op runs its reference on `device`, if it does."""
    if requested == "reference":
        return REFERENCE_CHOSEN
    name = _DEFAULT_BY_DEVICE.get(device.type) if requested == "auto" else requested
    return f"there are no kernels for {device.type}" if name is None else _unavailable_reason(name, device)


def shortcuts_allowed() -> bool:
    """Whether a layer may leave its plain form for a faster or leaner one. Not under `use_backend("reference")`."""
    return requested != "reference"


def runs_cpu_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a layer may hand these tensors to an op that exists only to be faster on a CPU.

    They must be plain, non-empty float32 CPU tensors, in an eager call without autocast that no tracer is watching.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or not are_plain_eager((x, *others)):
        return False
    return select_backend(x.device, kernels=("cpp",)) == "cpp"


def are_plain_eager(tensors: Sequence[Tensor | None]) -> bool:
    """What `runs_cpu_kernels` asks of the tensors and the call, whichever backend is in use."""
    if torch.is_autocast_enabled("cpu") or not compat.may_skip_dispatcher():
        return False
    return all(x is None or _is_plain_float32(x) for x in tensors)


def prefers_own_matmul(x: Tensor) -> bool:
    """Whether our matmul and convolutions should replace torch's in this call: an eager one, on a CPU."""
    return x.is_cpu and not torch.compiler.is_compiling() and own_matmul_enabled()


def has_amx() -> bool:
    """Whether this CPU multiplies bfloat16 matrices faster than our float32 kernels can."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


def own_matmul_enabled() -> bool:
    """Ours is faster than torch's only with vector instructions and OpenMP. `use_backend("cpp")` insists on it."""
    if requested != "auto":
        return requested == "cpp"
    kernels = _cpp_kernels()
    return kernels is not None and kernels.HAS_OPENMP and kernels.instruction_set() != "portable"


@functools.cache
def _cpp_kernels() -> ModuleType | None:
    if _unavailable_reason("cpp", torch.device("cpu")) is not None:
        return None
    return importlib.import_module("statm_kernels._cpu")


def _is_plain_float32(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def announce_fallback(reason: str) -> None:
    """Give a `FallbackWarning`, once for each `reason`."""
    warn_once(f"statm_kernels is using its slower PyTorch reference: {reason}")


def warn_once(message: str) -> None:
    """Give a `FallbackWarning`, unless it has been given before."""
    if message not in _announced:
        _announced.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=3)


@functools.cache
def _unavailable_reason(name: str, device: torch.device) -> str | None:
    return _cpp_unavailable_reason(device) if name == "cpp" else _triton_unavailable_reason(device)


def _cpp_unavailable_reason(device: torch.device) -> str | None:
    try:
        importlib.import_module("statm_kernels._cpu")
    except ImportError as error:
        remedy = "which slows every op, layer and model on a CPU; install g++, and then this package again"
        return f"the C++ kernels are not built ({error}), {remedy}"
    return None if device.type == "cpu" else f"the C++ kernels take CPU tensors, not {device.type}"


def _triton_unavailable_reason(device: torch.device) -> str | None:
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton is not installed ({error})"
    if not hasattr(triton, "knobs"):
        return f"Triton {triton.__version__} is too old for the kernels"
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda":
        return f"the Triton kernels take CUDA tensors, not {device.type}, unless TRITON_INTERPRET=1 is set"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or newer"
    remedy = "it needs a C compiler and Python's headers"
    try:
        triton.runtime.driver.active.get_current_target()  # at first use, this compiles Triton's driver
    except Exception as error:  # from the compiler, the linker or the loader, each with a type of its own
        return f"Triton cannot start ({error}); {remedy}"
    return f"Triton cannot build its launchers; {remedy}" if compat.triton_lacks_c_compiler() else None
