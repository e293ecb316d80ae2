"""What this machine is, and how fast it can go."""

import importlib.metadata
import platform
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from statm_kernels.diagnostics.timing import Call, time_interleaved
from statm_kernels.runtime.checks import expect_choice
from statm_kernels.runtime.compat import onednn_linear


def default_device() -> torch.device:
    """The GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def available_device(name: str | torch.device | None) -> torch.device:
    """The device of that name, or an error that lists those of this machine. None gives the default."""
    if name is None:
        return default_device()
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    expect_choice("device", str(name), available)
    return torch.device(name)


def dtypes_of(device: torch.device) -> tuple[str, ...]:
    """The names of the dtypes that the kernels take there. "tf32" is float32 with TF32 matmuls."""
    return ("float32", "tf32", "float16", "bfloat16") if device.type == "cuda" else ("float32", "float16", "bfloat16")


def version(package: str) -> str:
    """Of an installed package."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def environment(device: torch.device | None = None) -> dict[str, str]:
    """What a bug report or a benchmark result should say: the device, the versions and the C++ kernels' build."""
    return {
        "device": _device_name(device or default_device()),
        "statm-kernels": version("statm-kernels"),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": version("triton"),
        "cpp": _instruction_set(),
    }


def cache_bytes(device: torch.device) -> int | None:
    """The size of the last cache before the device's memory, if that can be told."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")  # such as "32768K"
    return max((1024 * int(size.read_text().rstrip("K\n")) for size in sizes), default=None)


def copy_bandwidth(device: torch.device, size: int = 1 << 29) -> float:
    """Bytes read plus bytes written per second, in a copy of `size` bytes."""
    return 2 * size / time_interleaved({"copy": copy_of(device, size)}, device)["copy"].seconds


def copy_of(device: torch.device, size: int) -> Call:
    """A call that copies `size` bytes."""
    source = torch.rand(size // torch.float32.itemsize, device=device)
    return partial(torch.empty_like(source).copy_, source)


def matmul_rate(device: torch.device, dtype: str, small: bool = False) -> float:
    """FLOP per second in a large matmul, or in a `small` one for a quick test.

    On a CPU torch has two libraries for it, and the faster counts.
    """
    size = 8192 if device.type == "cuda" else 1536
    if small:
        size = 64
    a, b = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=device)
    calls: dict[str, Call] = {"mm": lambda: a @ b}
    if device.type == "cpu" and dtype == "float32" and (onednn := onednn_linear()):
        calls["oneDNN"] = lambda: onednn(a, b)
    fastest = min(timing.seconds for timing in time_interleaved(calls, device).values())
    return 2 * size**3 / fastest


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most that `call` has allocated at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")  # negative where memory is freed
    return max(accumulate(changes, initial=0))


def _instruction_set() -> str:
    try:
        from statm_kernels import _cpu
    except ImportError:
        return "not built"
    return _cpu.instruction_set()


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"
