"""The short check of one shape: environment, parity and speed."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from statm_kernels.diagnostics.machine import available_device, environment
from statm_kernels.diagnostics.rivals import Workload
from statm_kernels.diagnostics.timing import time_interleaved
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.op import OP, time_space_attention
from statm_kernels.runtime.backend import select_backend, use_backend
from statm_kernels.runtime.checks import expect_choice, expect_positive
from statm_kernels.runtime.compat import matmul_uses_tf32

# Errors are shares of a tensor's largest value. These allow a few roundings of the dtype.
TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2.4e-2}
TF32_TOLERANCE = 5e-3
# Ring and spatial weights together. The float64 check holds several copies of them.
_MAX_ELEMENTS = 1 << 28
_WITHOUT_COMPILE = "         torch.compile was not among the rivals, and is often faster; statm check --compile adds it"


@dataclass(frozen=True)
class Speed:
    """Our time for one call, beside that of the fastest rival."""

    work: str  # "forward", or "forward and backward"
    microseconds: float
    rival: str
    rival_microseconds: float
    speedup: float


@dataclass(frozen=True)
class Report:
    """What `check` found. The errors are the largest differences from float64, as shares of the largest value."""

    environment: dict[str, str]
    shape: str
    backend: str
    output_error: float
    gradient_error: float
    tolerance: float
    passed: bool
    speeds: list[Speed]
    compiled_rivals: bool

    def lines(self) -> list[str]:
        """The report as `statm check` prints it."""
        parity = f"outputs {self.output_error:.1e}, gradients {self.gradient_error:.1e} from float64"
        rivals = "rival" if self.compiled_rivals else "eager rival"
        return [
            f"backend: {self.backend} on {self.environment['device']}",
            f"shape:   {self.shape}",
            f"parity:  {'ok' if self.passed else 'FAILED'}; {parity} (limit {self.tolerance:.1e})",
            *(
                f"speed:   {speed.speedup:.1f}x {speed.work} "
                f"({speed.microseconds:,.0f} us; best {rivals}: {speed.rival}, {speed.rival_microseconds:,.0f} us)"
                for speed in self.speeds
            ),
            *([] if self.compiled_rivals else [_WITHOUT_COMPILE]),
        ]


def check(
    batch: int = 32,
    slots: int = 11,
    memory: int = 6,
    heads: int = 4,
    width: int = 32,
    dtype: str = "float32",
    device: str | torch.device | None = None,
    compiled: bool = False,
) -> Report:
    """Compare the op with float64, and time it against einsum and SDPA and, if `compiled`, `torch.compile`.

    Args:
        batch, slots, memory, heads, width: B, N, L, H and E of `time_space_attention`.
        device: by default the GPU if there is one.
    """
    expect_positive(batch=batch, slots=slots, memory=memory, heads=heads, width=width)
    expect_choice("dtype", dtype, tuple(TOLERANCES))
    elements = batch * slots * heads * (memory * width + slots)
    if elements > _MAX_ELEMENTS:
        raise ValueError(f"this shape has {elements:,} elements, and the check takes at most {_MAX_ELEMENTS:,}")
    device = available_device(device)
    workload = Workload(batch, slots, memory, heads, width, dtype)
    inputs = workload.inputs(device)
    unsupported_reason = OP.unsupported_reason(Inputs(*inputs), Options())

    computed = _output_and_gradients(inputs)
    with use_backend("reference"):
        exact = _output_and_gradients([x.double() for x in inputs])
    errors = torch.stack([_error(a, b) for a, b in zip(computed, exact, strict=True)])
    output_error, gradient_errors = errors.split([1, len(inputs)])
    tf32 = dtype == "float32" and device.type == "cuda" and matmul_uses_tf32()
    tolerance = TF32_TOLERANCE if tf32 else TOLERANCES[dtype]
    return Report(
        environment=environment(device),
        shape=f"batch {batch}, {slots} slots, memory {memory}, {heads} heads of {width}, {dtype}",
        backend=select_backend(device, unsupported_reason),
        output_error=output_error.item(),
        gradient_error=gradient_errors.max().item(),
        tolerance=tolerance,
        passed=bool((errors <= tolerance).all()),
        speeds=[_speed(replace(workload, backward=backward), device, compiled) for backward in (False, True)],
        compiled_rivals=compiled,
    )


def _output_and_gradients(inputs: list[Tensor]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = time_space_attention(*leaves)
    grad_output = inputs[0].flip(-1)  # random values, and the same ones in every dtype
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output)]


def _error(computed: Tensor, exact: Tensor) -> Tensor:
    return (computed - exact).abs().max() / exact.abs().max().clamp(min=1)


def _speed(workload: Workload, device: torch.device, compiled: bool) -> Speed:
    timings = time_interleaved(workload.calls(device, compiled), device, seconds=0.1)
    ours = timings.pop("ours").seconds
    rival = min(timings, key=lambda name: timings[name].seconds)
    theirs = timings[rival].seconds
    return Speed(
        work="forward and backward" if workload.backward else "forward",
        microseconds=ours * 1e6,
        rival=rival,
        rival_microseconds=theirs * 1e6,
        speedup=theirs / ours,
    )
