"""Where and how a model computes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from statm_kernels.toolkit import PRECISIONS, default_device, expect_choice, float32_math


def device_named(name: str | torch.device | None) -> torch.device:
    """The device of that name, which has to exist. None is a GPU if there is one, and otherwise the CPU."""
    names = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    expect_choice("device", str(name or "cpu"), names)
    return torch.device(name or default_device())


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch within the block. The caller's random streams go on afterwards as if nothing had been drawn."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed, device)
        yield


def reseed(seed: int, device: torch.device) -> None:
    """Seed the CPU's random stream and that of `device`, and no other GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def inference(device: torch.device, precision: str) -> Iterator[None]:
    """A block with no gradients, in that precision, and with the same noise on every run."""
    expect_choice("precision", precision, PRECISIONS)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
    with torch.no_grad(), seeded(0, device), float32_math(tf32=precision == "tf32"), autocast:
        yield


@contextmanager
def evaluating(model: nn.Module, device: torch.device, precision: str) -> Iterator[None]:
    """`inference`, with the model in evaluation mode. Each of its layers then gets its own mode back."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        with inference(device, precision):
            yield
    finally:
        for layer, was_training in modes:
            layer.training = was_training
