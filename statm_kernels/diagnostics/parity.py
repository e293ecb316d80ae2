"""The parity of every op and layer with float64, beside plain PyTorch's own error in the same dtype."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.diagnostics.parity_subjects import SUBJECTS, Subject
from statm_kernels.diagnostics.report import TF32_TOLERANCE, TOLERANCES
from statm_kernels.runtime.backend import use_backend
from statm_kernels.runtime.precision import float32_math
from statm_kernels.runtime.small_case import ReferenceTensor

# We pass within so many times plain PyTorch's error, or within the dtype's tolerance.
_MARGIN = 4
# A layer before a ReLU gets biases of 1 and -1, and weights that are this much smaller.
_SHRINK = 0.15


class Errors(NamedTuple):
    """Relative L2 distances from float64."""

    ours: float
    pytorch: float


@dataclass(frozen=True)
class Parity:
    """One op or layer in one dtype."""

    name: str
    dtype: str
    outputs: Errors  # of the worst output
    gradients: Errors | None  # of the worst input's or parameter's; None for inference
    passed: bool


class _Results(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]


def check_all(device: torch.device, dtypes: Sequence[str]) -> Iterator[Parity]:
    """The parity of each of `SUBJECTS` in each of `dtypes`, which are as `dtypes_of` names them."""
    for name, subject in SUBJECTS.items():
        for dtype_name in dtypes:
            dtype = torch.float32 if dtype_name == "tf32" else getattr(torch, dtype_name)
            with float32_math(tf32=dtype_name == "tf32"):
                outputs, gradients = _errors(subject, device, dtype)
            tolerance = TF32_TOLERANCE if dtype_name == "tf32" else TOLERANCES[dtype_name]
            passed = all(_is_close(errors, tolerance) for errors in (outputs, gradients))
            yield Parity(name, dtype_name, outputs, gradients if subject.differentiated else None, passed)


def _is_close(errors: Errors, tolerance: float) -> bool:
    return math.isfinite(errors.ours) and errors.ours <= max(tolerance, _MARGIN * errors.pytorch)


def _errors(subject: Subject, device: torch.device, dtype: torch.dtype) -> tuple[Errors, Errors]:
    """Of the outputs, and of the gradients. All three runs start from the same rounded numbers."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layer = None if subject.layer is None else _prepared(subject.layer(), subject.before_relus).to(dtype)
        inputs = [torch.randn(shape).to(dtype) for shape in subject.shapes]
    ours = _run(subject, layer, inputs, device, dtype)
    with use_backend("reference"):
        # On these the ops' references stay in `dtype`, as a user's own code would.
        plain = _run(subject, layer, [x.as_subclass(ReferenceTensor) for x in inputs], device, dtype)
        exact = _run(subject, layer, inputs, device, torch.float64)
    return (
        Errors(_distance(ours.outputs, exact.outputs), _distance(plain.outputs, exact.outputs)),
        Errors(_distance(ours.gradients, exact.gradients), _distance(plain.gradients, exact.gradients)),
    )


@torch.no_grad()
def _prepared(layer: nn.Module, before_relus: Sequence[str]) -> nn.Module:
    # A bias of 0 or a norm's weight of 1 would hide a kernel that forgets it.
    for parameter in layer.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    # At a ReLU's kink, rounding alone would switch a gradient on or off, in either form.
    for name in before_relus:
        layer.get_parameter(f"{name}.weight").mul_(_SHRINK)
        layer.get_parameter(f"{name}.bias").normal_().sign_()
    return layer


def _run(
    subject: Subject, layer: nn.Module | None, inputs: list[Tensor], device: torch.device, dtype: torch.dtype
) -> _Results:
    layers = [] if layer is None else [copy.deepcopy(layer).to(device, dtype)]
    inputs = [x.to(device, dtype).detach().requires_grad_(subject.differentiated) for x in inputs]
    with torch.set_grad_enabled(subject.differentiated):
        returned = subject.call(*layers, *inputs)
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    if not subject.differentiated:
        return _Results(outputs, gradients=[])
    differentiable = [out for out in outputs if out.requires_grad]
    generator = torch.Generator().manual_seed(0)
    # Rounded to the coarsest dtype, so that every run gets the same ones.
    grad_outputs = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in differentiable]
    leaves = [*inputs, *(parameter for each in layers for parameter in each.parameters())]
    return _Results(outputs, list(torch.autograd.grad(differentiable, leaves, grad_outputs, materialize_grads=True)))


def _distance(computed: list[Tensor], exact: list[Tensor]) -> float:
    """The largest relative L2 distance. It is infinite if a number is not finite."""
    if not exact:
        return 0.0
    norms = torch.stack([x.detach().norm() for x in exact])
    gaps = torch.stack([(x.detach().double() - y.detach()).norm() for x, y in zip(computed, exact, strict=True)])
    # Some gradients are 0 but for rounding, as that of a key's bias is. Their scale is that of the others.
    distances = gaps / norms.clamp(min=0.01 * norms.max())
    return distances.nan_to_num(nan=math.inf, posinf=math.inf).max().item()
