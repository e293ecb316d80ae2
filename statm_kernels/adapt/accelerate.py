"""`accelerate`: run the slot attention and the decoders of someone else's model on our kernels."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn.utils import parametrize

from statm_kernels.adapt.adapter import Adapter
from statm_kernels.adapt.decoder_adapters.conv import ConvDecoderAdapter
from statm_kernels.adapt.decoder_adapters.mlp import MLPDecoderAdapter
from statm_kernels.adapt.decoder_adapters.transformer import TransformerDecoderAdapter
from statm_kernels.adapt.installed import Verdict, acceleration_of, host_class, install, uninstall, untried
from statm_kernels.adapt.report import Entry, Report
from statm_kernels.adapt.sequential import ConvStackAdapter, LinearStackAdapter
from statm_kernels.adapt.slot_adapter import SlotAttentionAdapter
from statm_kernels.adapt.snapshot import model_kept
from statm_kernels.layers.wrapped_method import runs_class_method
from statm_kernels.runtime.backend import shortcuts_allowed
from statm_kernels.runtime.checks import expect_run

ADAPTERS: tuple[Adapter, ...] = (
    SlotAttentionAdapter(),
    MLPDecoderAdapter(cuts_slots=True),
    MLPDecoderAdapter(cuts_slots=False),
    TransformerDecoderAdapter(),
    ConvStackAdapter(),
    ConvDecoderAdapter(),
    LinearStackAdapter(),
)


def accelerate(model: nn.Module, run: Callable[[], object]) -> Report:
    """Find the slot attention and the decoders in `model`, and run them on our kernels from now on.

    The model is changed in place, and keeps its parameters, their names, and its modules' signatures and outputs. Each
    replacement is first compared with the original, in outputs and gradients, in training and evaluation mode. The
    model's gradients, buffers and modes, and the random number generators, are left as they were.

    Args:
        run: takes no argument and calls the model once, as `lambda: loss(model, batch)` does. It is called once. It
            may run a backward pass, but must not step an optimiser.

    Returns:
        What was replaced, what was left, and why. Print it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    expect_run(run)
    if not shortcuts_allowed():
        raise RuntimeError('accelerate cannot prove kernels under use_backend("reference"), which turns them off')

    report = Report(replaced=[], left=[])
    findings: dict[str, list[tuple[bool, Verdict]]] = {}
    candidates = {name: (module, adapters) for name, module, adapters in _candidates(model)}
    kept = {name for name, (module, _) in candidates.items() if acceleration_of(module) is not None}
    try:
        for name, (module, adapters) in candidates.items():
            if (reason := _why_not_installable(module)) is not None:
                findings[name] = [(training, untried(adapters, reason)) for training in (True, False)]
            else:
                acceleration = acceleration_of(module) or install(module, adapters)
                findings[name] = acceleration.findings = []
        # A compiled model would show us no call. Importing the compiler takes seconds, so only if it is in use.
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, model_kept(model):
            run()
        for name, (module, adapters) in candidates.items():
            _add_entries(report, name, module, adapters, findings[name])
        kept |= {entry.name for entry in report.replaced}
    finally:
        for name, (module, _) in candidates.items():
            if name not in kept:
                uninstall(module)
            elif (installed := acceleration_of(module)) is not None:
                installed.findings = None
    return report


def _candidates(model: nn.Module) -> Iterator[tuple[str, nn.Module, list[Adapter]]]:
    """The modules that resemble something, outer ones first. Our own layers have nothing to gain."""
    ours: set[nn.Module] = set()
    for name, module in model.named_modules():
        if any(kind.__module__.startswith("statm_kernels.layers.") for kind in type(module).__mro__):
            ours.update(module.modules())
        if module not in ours and (adapters := [adapter for adapter in ADAPTERS if adapter.resembles(module)]):
            yield name, module, adapters


def _why_not_installable(module: nn.Module) -> str | None:
    if not runs_class_method(module, "forward"):
        return "something else has already replaced its forward"
    if parametrize.is_parametrized(module) or isinstance(module, torch.fx.GraphModule | torch.jit.ScriptModule):
        return "its class is one that torch generated"
    return None


def _add_entries(
    report: Report, name: str, module: nn.Module, adapters: Sequence[Adapter], findings: Sequence[tuple[bool, Verdict]]
) -> None:
    class_name = host_class(module).__name__
    if not findings and not any(_is_inside(name, entry.name) for entry in report.replaced):
        acceleration = acceleration_of(module)
        earlier = acceleration.verdicts.items() if acceleration is not None else ()
        findings = [(signature.modes[0], verdict) for signature, verdict in earlier]
        findings = findings or [(module.training, untried(adapters, "run did not call it with plain tensors"))]
    is_partly_replaced = any(verdict.replacement is not None for _, verdict in findings)
    for training, (adapter, replacement, reason) in findings:
        if adapter is None:
            continue
        outer = (entry.name for entry in report.replaced if entry.kind == adapter.kind)
        if replacement is None and any(_is_inside(name, other) for other in outer):
            continue
        if replacement is not None:
            entries, detail = report.replaced, replacement.summary
        elif is_partly_replaced:
            entries, detail = report.left, f"in a call in {'training' if training else 'evaluation'} mode, {reason}"
        else:
            entries, detail = report.left, str(reason)
        # The blocks of a stack are often left for the same reason as the stack.
        alike = (entry.name for entry in entries if (entry.kind, entry.detail) == (adapter.kind, detail))
        if not any(other == name or (replacement is None and _is_inside(name, other)) for other in alike):
            entries.append(Entry(name, class_name, adapter.kind, detail))


def _is_inside(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))
