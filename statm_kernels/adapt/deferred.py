"""Tensors that are not computed until they are needed, so that a module's own code can end in a fused kernel.

A `Deferred` stands for the result of an op, and carries a `Term` that says what it is, such as "the keys". A rule for
each known op turns terms into the next term, and the last rule of a chain runs the kernel. Any other op gets real
tensors, computed by replaying the ops that the module asked for. So code that only looks familiar keeps its results.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime.layout_cache import autocast_dtype

_CONTAINERS = (tuple, list, dict)
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow")
)
# After these, the gradient has to flow through the tensor itself.
_GRADIENT_WATCHERS = frozenset({"register_hook", "retain_grad"})


class Term:
    """What a deferred tensor is. Rules match on subclasses."""

    description: ClassVar[str]  # for messages, as in "logits"
    usable_without_grad: ClassVar[bool] = False  # whether rules may take it under a `no_grad` that it was made outside


class Deferral(NamedTuple):
    """A rule's answer that its op need not run yet."""

    term: Term | None  # None if no rule will take the result
    shape: tuple[int, ...]
    dtype: torch.dtype
    compute: Callable[[], Tensor] | None = None  # a cheaper way to the result than replaying the op
    differentiable: bool = True


# Takes its op's arguments. Returns a `Deferral`, the op's result, or None to have the op run on real tensors, which a
# call that does not fit its signature does too.
Rule = Callable[..., Any]


class _Mode(NamedTuple):
    """What changes an op's result besides its arguments."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None

    @staticmethod
    def current(device: torch.device) -> "_Mode":
        return _Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype(device.type))

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        if self == _Mode.current(device):
            yield
            return
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
        ):
            yield


class _Node:
    """A postponed op. It refers to other nodes and never to a `Deferred`, so those die when the module drops them."""

    def __init__(self, scope: "Scope", deferral: Deferral, mode: _Mode, func: Callable, arguments: tuple) -> None:
        self.scope = scope
        self.term = deferral.term
        self.shape = torch.Size(deferral.shape)
        self.dtype = deferral.dtype
        self.compute = deferral.compute
        self.mode = mode
        self.func = func
        self.arguments = arguments  # (args, kwargs), with nodes for deferred tensors
        self.value: Tensor | None = None

    def computed(self) -> Tensor:
        if self.value is None:
            with self.mode.restored(self.scope.device):
                self.value = self.compute() if self.compute is not None else self.replay(_Node.computed)
            self.scope.computed.append(Computed(self.term, self.scope.cause))
        return self.value

    def peek(self) -> Tensor:
        """The value, without keeping it. For callers below autograd, whose result has no graph."""
        return self.replay(_Node.peek) if self.value is None else self.value

    def replay(self, value_of: Callable[["_Node"], Tensor]) -> Tensor:
        args, kwargs = _mapped(value_of, _Node, self.arguments)
        return self.func(*args, **kwargs)

    def reads(self, addresses: set[int]) -> bool:
        """Whether its value, or one that it derives from, is in a storage at one of these `addresses`."""
        if self.value is not None and _address(self.value) in addresses:
            return True
        return any(parent.reads(addresses) for parent in _found(_Node, self.arguments))


class Deferred(Tensor):
    """A tensor with a shape and a dtype, whose values are computed if an op asks for them."""

    node: _Node

    @property
    def term(self) -> Term | None:
        """What it is, or None if it may no longer be that."""
        return self.node.term

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.node.shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.node.shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.node.dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.node.scope.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operands = _found(Deferred, (args, kwargs))
        return operands[0].node.scope.run(func, args, kwargs or {}, operands)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """For TorchScript and C++, which go around `__torch_function__`."""
        if isinstance(args[0], Deferred) and func.overloadpacket.__name__.endswith("_"):
            raise RuntimeError(f"an accelerated module cannot run {func} in place from TorchScript or C++")
        args, kwargs = _mapped(lambda x: x.node.peek(), Deferred, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Bridge(torch.autograd.Function):
    """Gives a `Deferred` its op's gradient. A custom `autograd.Function` links to it, and not to its value."""

    @staticmethod
    def forward(ctx: Any, node: _Node, *operands: Tensor) -> Tensor:
        ctx.node = node
        return _placeholder(node)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        node: _Node = ctx.node
        operands = []

        def own_alias(x: Tensor | _Node) -> Tensor:
            x = x.computed() if isinstance(x, _Node) else x
            operands.append(x.view_as(x))  # so that no path between two operands is counted
            return operands[-1]

        with node.mode.restored(node.scope.device):
            args, kwargs = _mapped(own_alias, (Tensor, _Node), node.arguments)
            output = node.func(*args, **kwargs)
        needed = [x for x in operands if x.requires_grad]
        create_graph = torch.is_grad_enabled()
        grads = iter(torch.autograd.grad(output, needed, grad_output, create_graph=create_graph, allow_unused=True))
        return None, *(next(grads) if x.requires_grad else None for x in operands)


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
        self._made: list[weakref.ref[Deferred]] = []

    def __enter__(self) -> "Scope":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        held = self._held() if error is None else []  # a traceback holds every local variable
        self._made.clear()
        self.rules = {}
        for x in held:
            node = x.node
            self.cause = f"it returns or keeps its {_description(x)}"
            value = node.computed()
            # This fails if autograd has saved `x`, which then goes on standing for its value.
            with node.mode.restored(self.device), suppress(RuntimeError):
                torch.utils.swap_tensors(x, value.view_as(value))

    def leaf(self, x: Tensor, term: Term) -> Deferred:
        """The real tensor `x`, as the start of a chain."""
        deferred = self._defer(Deferral(term, x.shape, x.dtype), _Mode.current(self.device), _identity, (x,), {})
        deferred.node.value = x
        return deferred

    def run(self, func: Callable, args: tuple, kwargs: dict, operands: list[Deferred]) -> Any:
        """Run or postpone an op that has these deferred `operands`."""
        rule = self.rules.get(func)
        mode = _Mode.current(self.device)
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

    def _rules_may_take(self, node: _Node, mode: _Mode) -> bool:
        if node.term is None or node.scope is not self:
            return False
        return node.mode == mode or (node.term.usable_without_grad and node.mode._replace(grad=False) == mode)

    def _defer(self, deferral: Deferral, mode: _Mode, func: Callable, args: tuple, kwargs: dict) -> Deferred:
        node = _Node(self, deferral, mode, func, _mapped(lambda x: x.node, Deferred, (args, kwargs)))
        if mode.grad and deferral.differentiable:
            deferred = _Bridge.apply(node, *_found(Tensor, (args, kwargs)))
        else:
            deferred = _placeholder(node)
        self._made.append(weakref.ref(deferred))
        return deferred

    def _run_on_values(self, func: Callable, args: tuple, kwargs: dict, operands: list[Deferred]) -> Any:
        name = getattr(func, "__name__", "an op")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        self.cause = f"it applies {name.strip('_')} to its {_description(operands[0])}"
        args, kwargs = _mapped(lambda x: x.node.computed(), Deferred, (args, kwargs))
        addresses = {_address(x.node.computed()) for x in operands}
        is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        changes_first = is_in_place or name in _WRITING_OPERATORS or name in _GRADIENT_WATCHERS
        self._before_writes(addresses, (args[:1] if changes_first else None, kwargs.get("out")))
        result = func(*args, **kwargs)
        self._before_writes(addresses, [result])  # we would not see a write through a view
        return result

    def _before_writes(self, addresses: set[int], targets: Any) -> None:
        """Compute all that derives from those of `targets` that are at `addresses`, and forget what it is."""
        addresses = addresses & {_address(x) for x in _found(Tensor, targets) if x.layout == torch.strided}
        for x in self._held() if addresses else ():
            if x.node.reads(addresses):
                x.node.computed()
                x.node.term = None

    def _held(self) -> list[Deferred]:
        return [x for reference in self._made if (x := reference()) is not None]


def _placeholder(node: _Node) -> Deferred:
    """It has one element of storage, which nothing reads."""
    strides = (0,) * len(node.shape)
    x = torch.empty_strided(node.shape, strides, dtype=node.dtype, device=node.scope.device).as_subclass(Deferred)
    x.node = node
    return x


def _identity(x: Tensor) -> Tensor:
    return x


def _description(x: Deferred) -> str:
    return "intermediate results" if x.term is None else x.term.description


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _mapped(function: Callable[[Any], Any], kind: Any, value: Any) -> Any:
    """A container like `value`, with `function` applied to each `kind` in it and in the containers in it."""
    if isinstance(value, dict):
        return dict(zip(value, _mapped(function, kind, list(value.values())), strict=True)) if value else {}
    items = list(value)
    for index, x in enumerate(items):
        if isinstance(x, kind):
            items[index] = function(x)
        elif isinstance(x, _CONTAINERS) and not isinstance(x, torch.Size):
            items[index] = _mapped(function, kind, x)
    return items if isinstance(value, list) else tuple(items)


def _found(kind: Any, value: Any) -> list[Any]:
    """Each `kind` that `_mapped` would visit, in its order."""
    found = []
    for x in value.values() if isinstance(value, dict) else value:
        if isinstance(x, kind):
            found.append(x)
        elif isinstance(x, _CONTAINERS):
            found += _found(kind, x)
    return found
