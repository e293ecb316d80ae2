"""`explain`: which path each of our layers took, and what kept it off a faster one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import nn

from statm_kernels.runtime import paths
from statm_kernels.runtime.checks import expect_run
from statm_kernels.runtime.paths import Note

_OUTSIDE_LAYERS = "outside any layer, as in backward passes"


@dataclass
class LayerPaths:
    """What one layer did. Each counter holds numbers of calls.

    Attributes:
        name: within the outermost module that was running, with the layer's class.
        paths: such as "fused" or "composed". A layer that has only one lists none.
        ops: with their backends, such as "time_space on triton".
        reasons: what kept calls off a faster path.
    """

    name: str
    paths: Counter[str] = field(default_factory=Counter)
    ops: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [self.name]
        if self.paths:
            lines.append(f"  path: {_with_counts(self.paths)}")
        if self.ops:
            lines.append(f"  ops: {_with_counts(self.ops)}")
        lines += [f"  slower because {reason}" for reason in self.reasons]
        return "\n".join(lines)


@dataclass(frozen=True)
class Explanation:
    """The layers that ran, in the order of their first calls. Print it."""

    layers: list[LayerPaths]

    def __str__(self) -> str:
        return "\n".join(map(str, self.layers)) or "No layer or op of statm_kernels ran."


def explain(run: Callable[[], object]) -> Explanation:
    """Call `run` once, and say which path each of our layers took and what kept it off a faster one.

    It adds no hook, so the paths are those of any other call. A compiled model shows the ops in its graph.

    Args:
        run: takes no argument and calls the model, as `lambda: loss(model, batch)` does.
    """
    expect_run(run)
    notes: list[Note] = []
    with paths.recording(into=notes):
        run()

    choosers = {id(note.layer) for note in notes if note.layer is not None}
    by_layer: dict[int, LayerPaths] = {}
    for note in notes:
        layer = _owner(note, choosers)
        if id(layer) not in by_layer:
            by_layer[id(layer)] = LayerPaths(_name(layer, note.callers))
        found = by_layer[id(layer)]
        counter = found.ops if note.layer is None else found.paths
        counter[note.path] += 1
        if note.reason is not None:
            found.reasons[note.reason] += 1
    return Explanation(list(by_layer.values()))


def _owner(note: Note, choosers: set[int]) -> nn.Module | None:
    """An op counts toward the nearest layer that chose a path, or else toward the module that called it."""
    if note.layer is not None:
        return note.layer
    innermost = note.callers[0] if note.callers else None
    return next((module for module in note.callers if id(module) in choosers), innermost)


def _name(layer: nn.Module | None, callers: Sequence[nn.Module]) -> str:
    if layer is None:
        return _OUTSIDE_LAYERS
    kind = type(layer).__name__
    names = (name for caller in reversed(callers) for name, module in caller.named_modules() if module is layer)
    name = next(names, "")
    return f"{name} ({kind})" if name else kind


def _with_counts(counter: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} (x{count})" for name, count in counter.items())
