"""Runs anyone's slot attention on our kernel, without forming its keys and values.

The module's own `forward` still runs, so its loop, GRU, sampling and outputs are whatever it says. Only the layers that
take its features are given deferred tensors, which `slot_rules` follows from there to the weighted mean.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from statm_kernels.adapt.adapter import Adapter, Call, LeftAloneError, Replacement, may_skip_small_call, say_slower
from statm_kernels.adapt.deferred import Scope
from statm_kernels.adapt.slot_rules import RULES
from statm_kernels.adapt.slot_terms import Epsilon, Features, Projected, Rounds
from statm_kernels.layers.slot_rounds import folding_is_cheaper
from statm_kernels.runtime import paths

# Following a round's ops takes a fixed time in Python, which the kernel wins back from this many feature values on.
_MIN_VALUES_PER_ROUND_CPU = 1 << 16
_MIN_VALUES_PER_ROUND_GPU = 1 << 18
_PROVED_WHOLE = 1 << 18  # values
_NO_ROUND = "it takes no mean of projected features, weighted by a softmax over slots"


class _Outcome(NamedTuple):
    """Of one call with deferred features."""

    output: Any
    rounds: Rounds
    reason: str | None  # why keys or values were formed after all


@dataclass(frozen=True)
class FoldedAttention(Replacement):
    """The module's own code, with its attention on our kernel.

    Attributes:
        entries: the names of the layers that take the features: their norm, or else their projections.
        needs_masks, epsilon, round_count: as in the call that it was found in; see `Rounds`.
    """

    entries: tuple[str, ...]
    needs_masks: bool = False
    epsilon: Epsilon = Epsilon()  # noqa: RUF009, since it is immutable
    round_count: int = 1

    @property
    def summary(self) -> str:
        return "attention runs as one kernel, without keys and values, in calls large enough to gain"

    def __call__(self, module: nn.Module, original: Callable[..., Any], call: Call) -> Any:
        if self._is_too_small(call):
            paths.note(module, "its own code", "this call has too few features to gain from the kernel")
            return original(*call.args, **call.kwargs)
        outcome = self.run(module, original, call)
        if outcome.reason is None:
            paths.note(module, "folded")
        else:
            say_slower(module, outcome.reason)
        return outcome.output

    def _is_too_small(self, call: Call) -> bool:
        if not may_skip_small_call():
            return False
        features = max(call.tensors(), key=Tensor.numel)
        per_round = _MIN_VALUES_PER_ROUND_CPU if features.is_cpu else _MIN_VALUES_PER_ROUND_GPU
        return features.numel() < per_round * self.round_count

    def run(self, module: nn.Module, original: Callable[..., Any], call: Call) -> _Outcome:
        """Call `original`, and see how far the kernel got."""
        rounds = Rounds(self.needs_masks, self.epsilon)
        sources: dict[int, Features] = {}

        def as_features(x: Tensor) -> Projected | None:
            return Projected(sources.setdefault(id(x), Features(x, rounds))) if x.ndim >= 3 else None

        entries = map(module.get_submodule, self.entries)
        with Scope(RULES, call.tensors()[0].device) as scope, scope.deferring_inputs(entries, as_features):
            output = original(*call.args, **call.kwargs)
        for term, cause in scope.computed:
            if isinstance(term, Projected) and term.projection is not None:
                return _Outcome(output, rounds, f"{cause} in a way that needs its keys or values to be formed")
        return _Outcome(output, rounds, scope.gradient_watch if rounds.workload else _NO_ROUND)


class SlotAttentionAdapter(Adapter):
    """Recognises slot attention by the ops that it runs."""

    kind = "slot attention"

    def resembles(self, module: nn.Module) -> bool:
        """Linear layers beside a recurrent cell, or three beside a norm. Not a model that holds such a module."""
        return _has_the_parts(module) and not any(_has_a_cell(x) and _has_the_parts(x) for x in module.children())

    def shrink(self, call: Call) -> Call:
        """A small call stays whole, in case the module is told its batch size."""
        return call if max(x.numel() for x in call.tensors()) <= _PROVED_WHOLE else super().shrink(call)

    def propose(self, module: nn.Module, call: Call) -> Replacement | None:
        reasons = []
        for entries in _possible_entries(module, call):
            _, rounds, reason = FoldedAttention(entries).run(module, module.forward, call.map_tensors(Tensor.clone))
            if reason is None:
                assert rounds.workload is not None
                if not folding_is_cheaper(*rounds.workload, on_cpu=call.tensors()[0].is_cpu):
                    raise LeftAloneError("this many slots and iterations cost more than projecting the features once")
                return FoldedAttention(entries, rounds.needs_masks, rounds.epsilon, rounds.count)
            reasons.append(reason)
        if not _has_a_cell(module):  # most likely ordinary attention
            return None
        raise LeftAloneError(reasons[0] if reasons else _NO_ROUND)


def _near_layers(module: nn.Module) -> list[nn.Module]:
    """Its children and theirs, which takes in a projection inside a Sequential or a wrapper."""
    return [layer for child in module.children() for layer in (child, *child.children())]


def _has_a_cell(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.RNNCellBase | nn.GRU) for layer in module.children())


def _has_the_parts(module: nn.Module) -> bool:
    if _has_a_cell(module):
        return sum(isinstance(layer, nn.Linear) for layer in _near_layers(module)) >= 2
    children = list(module.children())
    linears = sum(isinstance(layer, nn.Linear) for layer in children)
    norms = sum(isinstance(layer, nn.LayerNorm) for layer in children)
    return linears >= 3 and norms >= 1


def _possible_entries(module: nn.Module, call: Call) -> Iterator[tuple[str, ...]]:
    """Groups of layers that may take the features, the largest input first, and a norm before the layers it feeds."""
    takers: dict[int, list[str]] = {}
    inputs: dict[int, Tensor] = {}
    names: dict[nn.Module, str] = {
        layer: name for name, layer in module.named_modules() if isinstance(layer, nn.LayerNorm | nn.Linear)
    }

    def record(layer: nn.Module, args: tuple) -> None:
        if args and args[0].ndim >= 3:
            inputs[id(args[0])] = args[0]
            takers.setdefault(id(args[0]), []).append(names[layer])

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        call = call.map_tensors(Tensor.clone)
        module.forward(*call.args, **call.kwargs)
    by_positions = sorted(inputs, key=lambda key: -inputs[key].shape[:-1].numel())
    return iter(dict.fromkeys(tuple(dict.fromkeys(takers[key])) for key in by_positions))
