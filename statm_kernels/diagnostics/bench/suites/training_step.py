"""Training steps of modules that have no rival written out. Theirs is the reference backend, eager and compiled."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.diagnostics.bench.suite import Contest
from statm_kernels.diagnostics.bench.suites.plain import with_torch_linears
from statm_kernels.diagnostics.timing import Call
from statm_kernels.runtime.backend import use_backend


class TrainingStep(NamedTuple):
    """A module, and how to get a loss from it."""

    module: nn.Module
    loss: Callable[..., Tensor]  # called as `loss(module, *inputs)`
    inputs: list[Tensor]
    capturable: bool = True  # in a CUDA graph
    compiled_parts: tuple[str, ...] = ()  # the submodules that the compiled rival compiles, if not the whole loss


def loss_and_grads(module: nn.Module, loss: Callable[[], Tensor], dtype: str) -> tuple[Tensor, ...]:
    """The loss and the module's gradients. A `dtype` of half precision means autocast."""
    leaves = [parameter for parameter in module.parameters() if parameter.requires_grad]
    half_precision = None if dtype == "float32" else getattr(torch, dtype)
    with torch.autocast(leaves[0].device.type, half_precision, enabled=half_precision is not None):
        total = loss()
    return total, *torch.autograd.grad(total, leaves, materialize_grads=True)


def contest(build: Callable[[], TrainingStep], dtype: str, device: torch.device, compiled: bool) -> Contest:
    """The step that `build` gives, on our backend and on the reference."""
    torch.manual_seed(0)
    step = build()
    module = step.module.to(device)
    inputs = [x.to(device) for x in step.inputs]

    def call_of(module: nn.Module, loss: Callable[..., Tensor]) -> Call:
        return partial(loss_and_grads, module, partial(loss, module, *inputs), dtype)

    calls = {"ours": call_of(module, step.loss), "reference": use_backend("reference")(call_of(module, step.loss))}
    if compiled:
        rival = with_torch_linears(module)
        for name in step.compiled_parts:
            rival.get_submodule(name).compile(dynamic=False)
        loss = step.loss if step.compiled_parts else torch.compile(step.loss, dynamic=False)
        calls["compiled reference"] = use_backend("reference")(call_of(rival, loss))
    necessary_bytes = sum(x.nbytes for x in (*inputs, *module.parameters()))
    return Contest(calls, necessary_bytes=necessary_bytes, ungraphed=() if step.capturable else tuple(calls))
