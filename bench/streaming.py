"""Streams a long clip through a STATM block, and prints time per step and memory for each tenth of it."""

import argparse
import resource
import statistics
import time
from typing import NamedTuple

import torch

from statm_kernels import STATM, RingMemory
from statm_kernels.diagnostics.machine import default_device, environment
from statm_kernels.runtime.precision import float32_math


class Tenth(NamedTuple):
    """The measurements of one tenth of the clip."""

    seconds_per_step: float  # the median
    peak_bytes: int  # since the process started


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@torch.no_grad()
@float32_math(tf32=False)
def stream(frames: int, batch: int, device: torch.device) -> list[Tenth]:
    """Run the block on its own output for `frames` steps, and measure each tenth of them."""
    block = STATM().to(device)
    slots = torch.randn(batch, 11, 128, device=device)
    memory: RingMemory | None = RingMemory(block.capacity).stream()
    tenths = []
    for _ in range(10):
        seconds = []
        for _ in range(frames // 10):
            start = time.perf_counter()
            slots, memory = block(slots, memory)
            torch.get_device_module(device).synchronize(device)
            seconds.append(time.perf_counter() - start)
        tenths.append(Tenth(statistics.median(seconds), _peak_bytes(device)))
    return tenths


def main() -> None:
    """Print the machine, then a line for each tenth."""
    parser = argparse.ArgumentParser(prog="python -m bench.streaming", description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default=default_device())
    arguments = parser.parse_args()
    print(environment(arguments.device))
    for number, tenth in enumerate(stream(arguments.frames, arguments.batch, arguments.device), start=1):
        frame = number * (arguments.frames // 10)
        microseconds = tenth.seconds_per_step * 1e6
        print(f"to frame {frame:>6}: {microseconds:8.1f} us per step, peak {tenth.peak_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
