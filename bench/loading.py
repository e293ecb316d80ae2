"""Training clips a second from MOVi shards: `python -m bench.loading DIR`."""

import argparse
import os
import time
from contextlib import closing
from pathlib import Path

import torch

from statm_models.data.movi import MOVi
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.settings import SAViSettings
from statm_models.registry import PRESETS
from statm_models.tracking.windows import Windows
from statm_models.training.order import Order
from statm_models.util.prefetch import read_ahead


def clips_per_second(data: Path, preset: str, workers: int, batches: int) -> float:
    """The throughput of the trainer's own loader over `batches` batches per worker, after each worker's first."""
    config, settings = PRESETS[preset]
    assert isinstance(config, SAViConfig)
    assert isinstance(settings, SAViSettings)
    order = Order(
        Windows(MOVi(data, "train"), config, settings.frames, config.targets, settings.crop),
        settings.seed,
        settings.batch_size,
    )
    with closing(read_ahead(order.batch, workers * (1 + batches), workers, torch.device("cpu"))) as loader:
        times = [time.perf_counter() for _ in loader]
    return workers * batches * settings.batch_size / (times[-1] - times[workers - 1])


def main() -> None:
    """Print the throughput for the small and the large preset."""
    parser = argparse.ArgumentParser(prog="python -m bench.loading", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--batches", type=int, default=10, help="for each worker")
    arguments = parser.parse_args()
    for preset in ("statm_savi_small", "statm_savi_pp"):
        rate = clips_per_second(arguments.data, preset, arguments.workers, arguments.batches)
        print(f"{preset}: {rate:,.0f} clips a second with {arguments.workers} workers")


if __name__ == "__main__":
    main()
