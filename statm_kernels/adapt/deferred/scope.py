"""One call of a module: which of its ops are postponed, and when they have to run."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.adapt.deferred.nested import found, mapped
from statm_kernels.adapt.deferred.tensor import (
    Bridge,
    Deferral,
    Deferred,
    Mode,
    Node,
    Rule,
    Term,
    is_plain,
    placeholder,
    real_value,
)
from statm_kernels.adapt.deferred.writes import WriteWatcher, address, written_tensors
from statm_kernels.runtime import compat

# After these, the gradient has to flow through the tensor itself.
_GRADIENT_WATCHERS = frozenset({"register_hook", "retain_grad"})


class Computed(NamedTuple):
    """A deferred tensor whose values were needed."""

    term: Term | None
    cause: str  # as in "it applies clamp to its logits"


class Scope:
    """A context for one call of a module. On leaving it, each `Deferred` that is still held becomes a plain tensor."""

    def __init__(self, rules: Mapping[Callable, Rule], device: torch.device) -> None:
        self.rules = rules
        self.device = device
        self.computed: list[Computed] = []
        self.cause = ""
        # The cause, if the module has asked for the gradient of a deferred tensor, which a kernel may have passed by.
        self.gradient_watch: str | None = None
        self._made: list[weakref.ref[Deferred]] = []
        # The storages of the real tensors that postponed ops have taken, by address.
        self._inputs: weakref.WeakValueDictionary[int | None, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._began_with_hooks = compat.may_have_saved_tensor_hooks()

    def __enter__(self) -> "Scope":
        self._watcher = WriteWatcher(self._before_write)
        self._watcher.__enter__()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._watcher.__exit__(kind, error, traceback)
        del self._watcher  # it refers to this scope, which would then wait for the garbage collector
        held = self._held() if error is None else []  # a traceback holds every local variable
        self._made.clear()
        self.rules = {}
        for x in held:
            node = x.node
            self.cause = f"it returns or keeps its {_description(x)}"
            value = real_value(x)
            # This fails if autograd has saved `x`, which then goes on standing for its value.
            with node.mode.restored(self.device), suppress(RuntimeError):
                torch.utils.swap_tensors(x, value.view_as(value))

    def leaf(self, x: Tensor, term: Term) -> Deferred:
        """The real tensor `x`, as the start of a chain."""
        deferred = self._defer(Deferral(term, x.shape, x.dtype), Mode.current(self.device), _identity, (x,), {})
        deferred.node.value = x
        return deferred

    @contextmanager
    def deferring_inputs(self, layers: Iterable[nn.Module], term_of: Callable[[Tensor], Term | None]) -> Iterator[None]:
        """A context in which a real input of these `layers` starts a chain, if `term_of` gives it a term."""
        thread = threading.get_ident()  # DataParallel's replicas share their hooks

        def defer(layer: nn.Module, args: tuple) -> tuple | None:
            x = args[0] if args else None
            if threading.get_ident() != thread or type(x) is not Tensor or x.device != self.device:
                return None
            term = term_of(x)
            return None if term is None else (self.leaf(x, term), *args[1:])

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(defer))
            yield

    def run(self, func: Callable, args: tuple, kwargs: dict, operands: list[Deferred]) -> Any:
        """Run or postpone an op that has these deferred `operands`."""
        rule = self.rules.get(func)
        mode = Mode.current(self.device)
        if rule is not None and all(self._rules_may_take(x.node, mode) for x in operands):
            try:
                result = rule(*args, **kwargs)
            except TypeError:  # an argument that the rule does not know
                result = None
            if isinstance(result, Deferral):
                return self._defer(result, mode, func, args, kwargs)
            if result is not None:
                return result
        return self._run_on_values(func, args, kwargs, operands)

    def note_computed(self, term: Term | None) -> None:
        """Record that a deferred tensor's values were needed, and why."""
        self.computed.append(Computed(term, self.cause))

    def _rules_may_take(self, node: Node, mode: Mode) -> bool:
        # A checkpoint within the module replays its ops after this scope has ended, and has to see the same ones.
        if node.term is None or node.scope is not self or mode.saved_tensor_hooks != self._began_with_hooks:
            return False
        return node.mode == mode or (node.term.usable_without_grad and node.mode._replace(grad=False) == mode)

    def _defer(self, deferral: Deferral, mode: Mode, func: Callable, args: tuple, kwargs: dict) -> Deferred:
        node = Node(self, deferral, mode, func, mapped(lambda x: x.node, Deferred, (args, kwargs)))
        operands = found(Tensor, (args, kwargs))
        for x in operands:
            if isinstance(x, Deferred):
                x.node.has_users = True
            elif is_plain(x) and x.layout == torch.strided:
                storage = x.untyped_storage()
                self._inputs[storage.data_ptr()] = storage
        deferred = Bridge.apply(node, *operands) if mode.grad and deferral.differentiable else placeholder(node)
        self._made.append(weakref.ref(deferred))
        return deferred

    def _run_on_values(self, func: Callable, args: tuple, kwargs: dict, operands: list[Deferred]) -> Any:
        name = getattr(func, "__name__", "an op")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        self.cause = f"it applies {name.strip('_')} to its {_description(operands[0])}"
        args, kwargs = mapped(real_value, Deferred, (args, kwargs))
        addresses = {address(x.node.computed()) for x in operands}
        if name in _GRADIENT_WATCHERS:
            self.gradient_watch = f"{self.cause}, whose gradient our kernel does not form"
            self._settle(addresses, args[:1])
        self._settle(addresses, written_tensors(func, args, kwargs))
        result = func(*args, **kwargs)
        self._settle(addresses, found(Tensor, [result]))  # no rule knows of this view
        return result

    def _before_write(self, targets: list[Tensor]) -> None:
        """If a chain reads one of these real tensors, give up on all chains, since terms hold copies of it."""
        targets = [x for x in targets if is_plain(x) and address(x) in self._inputs]
        if targets:
            self.cause = "it changes an input of a postponed op in place"
            self.rules = {}
            self._settle(set(self._inputs), targets)

    def _settle(self, addresses: Set[int | None], tensors: Sequence[Tensor]) -> None:
        """Compute all that derives from those of `tensors` that are at `addresses`, and forget what it is."""
        addresses = addresses & {address(x) for x in tensors}
        for x in self._held() if addresses else ():
            if x.node.reads(addresses):
                x.node.forget_shortcuts()
                x.node.computed()
                x.node.term = None

    def _held(self) -> list[Deferred]:
        return [x for reference in self._made if (x := reference()) is not None]


def _identity(x: Tensor) -> Tensor:
    return x


def _description(x: Deferred) -> str:
    return "intermediate results" if x.term is None else x.term.description
