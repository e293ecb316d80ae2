"""Where and how a model computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from statm_kernels.toolkit import default_device, expect_choice


def device_named(name: str | torch.device | None) -> torch.device:
    """None is a GPU, if there is one."""
    names = ["cpu"] + ["cuda"] * torch.cuda.is_available() + [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    expect_choice("device", str(name or "cpu"), names)
    return torch.device(name or default_device())


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The caller's random streams go on afterwards as if nothing had been drawn."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def inference(device: torch.device, precision: str) -> Iterator[None]:
    """No gradients, and the same noise on every run."""
    expect_choice("precision", precision, ("float32", "bfloat16"))
    with torch.no_grad(), seeded(0, device), torch.autocast(device.type, torch.bfloat16, precision == "bfloat16"):
        yield
