"""Streams a long clip through a STATM block, and prints time per step and memory for each tenth of it."""

import argparse
import resource
import statistics
import time

import torch

from statm_kernels import STATM, RingMemory
from statm_kernels.diagnostics.machine import default_device, environment


@torch.no_grad()
def stream(frames: int, batch: int, device: torch.device) -> list[tuple[float, int]]:
    """The median seconds per step and the peak bytes so far, after each tenth of the frames."""
    block, slots = STATM().to(device), torch.randn(batch, 11, 128, device=device)
    memory: RingMemory | None = RingMemory(block.capacity).stream()
    tenths = []
    for _ in range(10):
        seconds = []
        for _ in range(frames // 10):
            start = time.perf_counter()
            slots, memory = block(slots, memory)
            torch.get_device_module(device).synchronize(device)
            seconds.append(time.perf_counter() - start)
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tenths.append(
            (statistics.median(seconds), torch.cuda.max_memory_allocated(device) if device.type == "cuda" else on_host)
        )
    return tenths


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.streaming", description=__doc__)
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default=default_device())
    arguments = parser.parse_args()
    print(environment(arguments.device))
    for tenth, (seconds, peak) in enumerate(stream(arguments.frames, arguments.batch, arguments.device), start=1):
        frame = tenth * (arguments.frames // 10)
        print(f"to frame {frame:>6}: {seconds * 1e6:8.1f} us per step, peak {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
