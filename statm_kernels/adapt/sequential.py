"""The adapters for an `nn.Sequential` of convolutions, as in a spatial broadcast decoder, or of large linear layers.

The layers are read anew at each call, and one that is unknown, hooked or wrapped is called as it is.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn

from statm_kernels.adapt.adapter import PROOF_SAMPLES, Adapter, Call, LeftAloneError, Replacement, may_skip_small_call
from statm_kernels.adapt.conv_run import ConvRun, leading_convs, why_no_kernels
from statm_kernels.adapt.installed import host_class, is_sequential
from statm_kernels.ops.linear.op import linear
from statm_kernels.runtime import paths
from statm_kernels.runtime.unmodified import is_unmodified

# Below this many multiplications, our matmul saves less time than it takes to get there.
_LARGE_MATMUL = 1 << 22
# So many rows of a linear layer's input show whether it is that large.
_PROOF_ROWS = 256

_MATMUL = "our CPU matmul"


@dataclass
class _Step:
    """What is done for the next few modules."""

    count: int  # of the modules
    run: Callable[[Tensor], Tensor] | None = None  # None if they are called
    path: str | None = None  # what `run` does
    reason: str | None = None  # why a convolution or a linear layer is called


@dataclass(frozen=True)
class FasterSequential(Replacement):
    """`nn.Sequential.forward`, with our ops for the layers that gain from them."""

    paths_taken: tuple[str, ...]

    @property
    def summary(self) -> str:
        return "; ".join(self.paths_taken)

    def __call__(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        if len(call.args) != 1 or call.kwargs:
            return original(*call.args, **call.kwargs)
        out, steps = _run(module, call.args[0])
        if paths.is_recording():
            for step in steps:
                if step.path or step.reason:
                    paths.note(module, step.path or "its own layers", step.reason)
        return out


class _SequentialAdapter(Adapter):
    warns = False

    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        if len(call.args) != 1 or call.kwargs:
            return None
        _, steps = _run(module, call.args[0])
        if taken := tuple(dict.fromkeys(step.path for step in steps if step.path)):
            return FasterSequential(taken)
        self._explain(steps)
        return None

    def _explain(self, steps: list[_Step]) -> None:
        """Raise `LeftAloneError` if a user would want to know why no step is ours."""


class ConvStackAdapter(_SequentialAdapter):
    """A decoder's or an encoder's convolutions."""

    kind = "convolutions"

    def resembles(self, module: nn.Module) -> bool:
        return is_sequential(module) and any(isinstance(x, nn.Conv2d | nn.ConvTranspose2d) for x in _layers(module))

    def _explain(self, steps: list[_Step]) -> None:
        raise LeftAloneError("; ".join(dict.fromkeys(step.reason for step in steps if step.reason)))


class LinearStackAdapter(_SequentialAdapter):
    """A large MLP on a CPU."""

    kind = "linear layers"
    is_distinctive = False

    def resembles(self, module: nn.Module) -> bool:
        if not is_sequential(module) or ConvStackAdapter().resembles(module):
            return False
        return any(type(layer) is nn.Linear and layer.weight.is_cpu for layer in _layers(module))

    def shrink(self, call: Call) -> Call:
        def first_rows(x: Tensor) -> Tensor:
            return x[: max(PROOF_SAMPLES, math.ceil(_PROOF_ROWS / max(x.shape[1:-1].numel(), 1)))] if x.ndim > 1 else x

        return call.map_tensors(first_rows)


def _layers(sequential: nn.Module) -> Iterator[nn.Module]:
    """In order, with plain nested ones opened and identities dropped."""
    for layer in cast(nn.Sequential, sequential):
        if host_class(layer) is nn.Sequential and is_unmodified(layer, type(layer)):
            yield from _layers(layer)
        elif not is_unmodified(layer, nn.Identity):
            yield layer


def _run(sequential: nn.Module, x: Any) -> tuple[Any, list[_Step]]:
    modules = list(_layers(sequential))
    steps = []
    while modules:
        step = _next_step(modules, x)
        for function in [step.run] if step.run else modules[: step.count]:
            x = function(x)
        del modules[: step.count]
        steps.append(step)
    return x, steps


def _next_step(modules: Sequence[nn.Module], x: Any) -> _Step:
    first = modules[0]
    if not isinstance(first, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
        return _Step(1)
    if reason := why_no_kernels(x):
        return _Step(1, reason=reason)
    return _linear_step(first, modules[1:], x) if isinstance(first, nn.Linear) else _conv_step(modules, x)


def _conv_step(modules: Sequence[nn.Module], x: Tensor) -> _Step:
    layers, count = leading_convs(modules)
    if not layers:
        return _Step(1, reason="a convolution is edited, strided, dilated or grouped, or has unusual padding")
    if x.ndim != 4:
        return _Step(count, reason="its input has no batch axis")
    run = ConvRun(layers, x)
    if reason := run.why_not_faster():
        return _Step(count, reason=reason)
    if run.batch_size < run.min_batch_size and may_skip_small_call():
        return _Step(count, reason="this call has too few images to gain from the kernels")
    return _Step(count, run, path=run.path)


def _linear_step(layer: nn.Linear, later: Sequence[nn.Module], x: Tensor) -> _Step:
    if not is_unmodified(layer, nn.Linear):
        return _Step(1, reason="a linear layer is hooked or edited")
    if not x.is_cpu or x.numel() * layer.out_features < _LARGE_MATMUL:
        return _Step(1)
    relu = bool(later) and is_unmodified(later[0], nn.ReLU)
    return _Step(1 + relu, lambda x: linear(x, layer.weight, layer.bias, relu), path=_MATMUL)
