"""Whole training steps of other people's models, before and after `accelerate`: python -m bench.hosts FOLDER

FOLDER holds clones of pairlab/SlotFormer, martius-lab/slotcontrast, martius-lab/videosaur, singhgautam/steve and
lucidrains/slot-attention. They need einops, omegaconf, timm, torchmetrics, torchvision and pytorch-lightning.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from bench.host_models import HOSTS, Host
from statm_kernels import accelerate
from statm_kernels.diagnostics.machine import peak_bytes

Step = Callable[[], None]


def training_steps(host: Host) -> tuple[Step, Step, str]:
    """A step of the model as it is, one of an accelerated copy, and the report on that copy."""
    accelerated = copy.deepcopy(host.model)
    report = accelerate(accelerated, lambda: host.loss(accelerated))
    return _training_step(host, host.model), _training_step(host, accelerated), str(report)


def _training_step(host: Host, model: nn.Module) -> Step:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step() -> None:
        host.loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _seconds(step: Step, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def _row(name: str, host: Host, steps: tuple[Step, Step], device: torch.device, rounds: int) -> str:
    for step in steps:  # makes the optimiser's state, and warms up
        step()
    mib_before, mib_after = (peak_bytes(step, device) / 2**20 for step in steps)
    turns = [[_seconds(step, device) for step in steps] for _ in range(rounds)]
    before, after = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    cells = (f"{before:.0f}", f"{after:.0f}", f"{before / after:.2f}x", f"{mib_before:.0f}", f"{mib_after:.0f}")
    return f"| {' | '.join((name, host.batch, *cells))} |"


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=list(HOSTS))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each batch size")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each model, taken in turns")
    parser.add_argument("--reports", action="store_true", help="also print what accelerate replaced")
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is no folder")

    print("| Model | Batch | ms before | ms after | Speed-up | Peak MiB before | Peak MiB after |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    reports = []
    for name in arguments.hosts:
        torch.manual_seed(0)
        host = HOSTS[name](arguments.folder, arguments.device, arguments.scale)
        before, after, report = training_steps(host)
        reports.append(f"\n{name}\n{report}")
        print(_row(name, host, (before, after), arguments.device, arguments.rounds), flush=True)
    if arguments.reports:
        print(*reports, sep="\n")


if __name__ == "__main__":
    main()
