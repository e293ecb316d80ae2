"""Where a training process runs: its device, its rank under torchrun, and its loader workers."""

import os
from typing import NamedTuple

import torch

from statm_kernels.toolkit import expect_choice
from statm_models.util.devices import device_named
from statm_models.util.prefetch import default_workers


class Placement(NamedTuple):
    """That of this process."""

    device: torch.device
    workers: int
    rank: int
    ranks: int


def placement_of(device: str | None, workers: int | None) -> Placement:
    """From the arguments of `train` with these names, and the variables that torchrun sets."""
    expect_choice("workers", workers or 0, range(1025))
    launched = torch.distributed.is_torchelastic_launched()
    rank = int(os.environ["RANK"]) if launched else 0
    ranks = int(os.environ["WORLD_SIZE"]) if launched else 1
    ranks_on_node = int(os.environ["LOCAL_WORLD_SIZE"]) if launched else 1
    target = device_named(device)
    if target.type == "cuda" and ranks > 1:
        target = device_named(f"cuda:{os.environ['LOCAL_RANK']}")
    return Placement(target, default_workers(target, ranks_on_node) if workers is None else workers, rank, ranks)
