"""What this machine is, and how fast it can go."""

import importlib.metadata
import platform
from pathlib import Path

import torch

from statm_kernels.diagnostics.timing import time_interleaved


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def environment(device: torch.device | None = None) -> dict[str, str]:
    device = device or default_device()
    found = {"device": _device_name(device), "python": platform.python_version(), "torch": str(torch.__version__)}
    found["triton"] = next((each.version for each in importlib.metadata.distributions(name="triton")), "not installed")
    try:
        from statm_kernels import _cpu  # type: ignore[attr-defined]

        found["cpp"] = _cpu.instruction_set()
    except ImportError:
        found["cpp"] = "not built"
    return found


def copy_bandwidth(device: torch.device, size: int = 1 << 29) -> float:
    """Bytes read plus bytes written per second, in a copy of `size` bytes."""
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    return 2 * size / time_interleaved({"copy": lambda: target.copy_(source)}, device)["copy"].seconds


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"
