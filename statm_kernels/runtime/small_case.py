"""The small, seeded problem on which compiled kernels are checked, and how close their results must be."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Outputs and gradients, by a name that a warning can give.
Results = Mapping[str, Tensor]

# A kernel's error may be so many times the reference's own, plus a share of the result's size. That share covers what
# only a GPU does: approximate exponentials, and tensor cores that cut off where others round.
_OWN_ERRORS = 4
_SHARE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 1e-2}
_FEW_NUMBERS = 16
_NEGLIGIBLE = 1e-4

# What masks repeat. Its length is a prime that is no usual number of slots, so that samples differ.
MASK_PATTERN = (1, 0, 1, 1, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0, 1)
DROPOUT_SEED = (0x9E3779B9, 0x7F4A7C15)


class SmallCase(Hashable, Protocol):
    """A call that launches the same binaries as the user's. Equal cases share a check, so it holds no tensors."""

    @property
    def name(self) -> str:
        """What warnings call it."""

    @property
    def dtype(self) -> torch.dtype:
        """The least precise that it computes in."""

    def on_kernels(self, device: torch.device) -> Results:
        """The results from the kernels, on this GPU."""

    def on_reference(self, dtype: torch.dtype) -> Results:
        """The results from the reference, on the CPU, computed in `dtype` from the same inputs."""


class ReferenceTensor(Tensor):
    """Ops run their reference on it, in its own dtype. Unlike `use_backend`, it leaves other threads' calls alone."""


class Random(NamedTuple):
    """A floating-point tensor that is yet to be drawn: uniform, with a standard deviation of `scale`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    scale: float = 1.0
    mean: float = 0.0
    # Moves each number so much further from 0. At a ReLU's kink, rounding alone would switch a gradient on or off.
    gap: float = 0.0

    def make(self, generator: torch.Generator) -> Tensor:
        """The tensor, on the CPU."""
        bound = math.sqrt(3) * self.scale
        x = torch.empty(self.shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)
        return (x + self.gap * x.sign() + self.mean).to(self.dtype)


class Fixed(NamedTuple):
    """A tensor of integers or booleans that is yet to be made. `values` are repeated until they fill it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: tuple[int, ...]

    def make(self, generator: torch.Generator) -> Tensor:
        """The tensor, on the CPU."""
        index = torch.arange(math.prod(self.shape)) % len(self.values)
        return torch.tensor(self.values, dtype=self.dtype)[index].view(self.shape)


SmallInput = Random | Fixed | None


def like(x: Tensor | None, *sizes: int, **distribution: float) -> SmallInput:
    """A stand-in for `x`, whose leading axes have these `sizes`. Integers and booleans follow `MASK_PATTERN`.

    Args:
        distribution: for floating-point numbers, the fields of `Random`.
    """
    if x is None:
        return None
    shape = (*sizes, *x.shape[len(sizes) :])
    if x.is_floating_point():
        return Random(shape, x.dtype, **distribution)
    return Fixed(shape, x.dtype, MASK_PATTERN)


def holding(x: Tensor | None, values: Sequence[int]) -> SmallInput:
    """A stand-in for the vector of integers `x`, with these values."""
    return None if x is None else Fixed((len(values),), x.dtype, tuple(values))


def seeded_generator() -> torch.Generator:
    """A generator of our own, so that the user's random streams do not move."""
    return torch.Generator().manual_seed(0)


def to_gpu(x: Tensor, device: torch.device) -> Tensor:
    """A copy that torch's sync debug mode lets pass."""
    return x.to(device, non_blocking=True)


def to_cpu(results: Results) -> Results:
    """Copies from the current GPU. Waiting on an event, unlike a blocking copy, passes torch's sync debug mode."""
    copies = {name: x.detach().to("cpu", non_blocking=True) for name, x in results.items()}
    copied = torch.cuda.Event()
    copied.record()
    copied.synchronize()
    return copies


def disagreement(case: SmallCase, results: Results, tf32: bool) -> str | None:
    """A phrase that says which of the kernels' `results` is further from the reference than rounding explains."""
    # TF32 has the digits of float16.
    dtype = torch.float16 if tf32 and case.dtype == torch.float32 else case.dtype
    exact = case.on_reference(torch.float64)
    rounded = case.on_reference(dtype)
    # The largest error finds one wrong number, and the root mean square a small error in all of them.
    for size in (_largest, _root_mean_square):
        sizes = {name: size(x) for name, x in exact.items()}
        greatest = max(sizes.values())
        for name, expected in exact.items():
            # A result may be small by luck, or 0 because its terms cancel. Its rounding errors are then not small.
            by_chance = expected.numel() < _FEW_NUMBERS or sizes[name] < _NEGLIGIBLE * greatest
            own_error = size((rounded[name] - expected).nan_to_num(0, 0, 0))
            allowed = _OWN_ERRORS * own_error + _SHARE[dtype] * (greatest if by_chance else sizes[name])
            error = size(results[name] - expected)
            if not error <= allowed:
                return f"{name} is off by {error:.2g}, where rounding explains {allowed:.2g}"
    return None


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _root_mean_square(x: Tensor) -> float:
    return x.square().mean().sqrt().item() if x.numel() else 0.0
