"""What this machine is, and how fast it can go."""

import importlib.metadata
import platform
from itertools import accumulate
from pathlib import Path

import torch

from statm_kernels.diagnostics.timing import Call, time_interleaved


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def environment(device: torch.device | None = None) -> dict[str, str]:
    device = device or default_device()
    found = {"device": _device_name(device), "python": platform.python_version(), "torch": str(torch.__version__)}
    found["triton"] = next((each.version for each in importlib.metadata.distributions(name="triton")), "not installed")
    try:
        from statm_kernels import _cpu

        found["cpp"] = _cpu.instruction_set()
    except ImportError:
        found["cpp"] = "not built"
    return found


def copy_bandwidth(device: torch.device, size: int = 1 << 29) -> float:
    """Bytes read plus bytes written per second, in a copy of `size` bytes."""
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * size / time_interleaved({"copy": lambda: target.copy_(source)}, device)["copy"].seconds


def matmul_rate(device: torch.device, dtype: str, small: bool = False) -> float:
    """FLOP per second in a large matrix product. On a CPU torch has two libraries for it, and the faster counts."""
    size = 64 if small else 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=device)
    calls: dict[str, Call] = {"mm": lambda: a @ b}
    if (device.type, dtype) == ("cpu", "float32") and torch.backends.mkldnn.is_available():
        calls["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return 2 * size**3 / min(timing.seconds for timing in time_interleaved(calls, device).values())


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
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"
