"""The STATM paper's Table 3: segmenting 250 videos of 24 frames at batch 32. `python -m bench.table3`."""

import argparse
import json
import time
from itertools import product

import torch

from bench.suites.model import OBJECTS, ObjectCounts, boxes_for
from statm_kernels.diagnostics.machine import default_device, environment, peak_bytes
from statm_kernels.runtime.precision import float32_math
from statm_models import create

FRAMES = 24


@torch.no_grad()
@float32_math(tf32=False)
def measure(
    preset: str, objects: ObjectCounts, videos: int, batch: int, frames: int, device: torch.device
) -> dict[str, str | float]:
    """The time to segment all the videos, and the peak memory of one batch with its float frames and labels.

    The frames are on the device already, as bytes.
    """
    torch.manual_seed(0)
    model = create(preset).to(device).eval()
    pixels = torch.randint(256, (videos, frames, 3, 64, 64), dtype=torch.uint8, device=device).split(batch)
    boxes = boxes_for(videos, objects, device)[torch.randperm(videos)].split(batch)

    def segment(number: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            model.labels(model.track(pixels[number] / 255, boxes[number]))

    for number in range(len(pixels) if device.type == "cuda" else 1):  # cuDNN plans each shape once
        segment(number)
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for number in range(len(pixels)):
        segment(number)
    synchronize(device)
    seconds = round(time.perf_counter() - start, 3)
    return {
        "preset": preset,
        "slots": objects.most + 1,
        "seconds": seconds,
        "peak_gb": peak_bytes(lambda: segment(0), device) / 1e9,
    }


def main() -> None:
    """Print a JSON line for SAVi and for STATM-SAVi, with 11 and with 24 slots."""
    parser = argparse.ArgumentParser(prog="python -m bench.table3", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--videos", type=int, default=250)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--frames", type=int, default=FRAMES)
    arguments = parser.parse_args()
    print(json.dumps({"machine": environment(arguments.device), **vars(arguments)}, default=str))
    for preset, objects in product(("savi_small", "statm_savi_small"), OBJECTS.values()):
        row = measure(preset, objects, arguments.videos, arguments.batch, arguments.frames, arguments.device)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
