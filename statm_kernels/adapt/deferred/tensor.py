"""A deferred tensor, the postponed op behind it, and its place in autograd's graph."""

from collections.abc import Callable, Iterator, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.adapt.deferred.nested import found, mapped
from statm_kernels.adapt.deferred.writes import address
from statm_kernels.runtime import compat
from statm_kernels.runtime.layout_cache import autocast_dtype

if TYPE_CHECKING:
    from statm_kernels.adapt.deferred.scope import Scope

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Term:
    """What a deferred tensor is. Rules match on subclasses."""

    description: ClassVar[str]  # for messages, as in "logits"
    usable_without_grad: ClassVar[bool] = False  # whether rules may take it under a `no_grad` that it was made outside


class Deferral(NamedTuple):
    """A rule's answer that its op need not run yet."""

    term: Term | None  # None if no rule will take the result
    shape: tuple[int, ...]
    dtype: torch.dtype
    compute: Callable[[], Tensor | None] | None = None  # a cheaper way than replaying the op; it may decline
    differentiable: bool = True


# Takes its op's arguments. Returns a `Deferral`, the op's result, or None to have the op run on real tensors, which a
# call that does not fit its signature does too.
Rule = Callable[..., Any]


class Mode(NamedTuple):
    """What changes an op's result besides its arguments, or where its saved tensors go."""

    grad: bool
    inference: bool
    autocast: torch.dtype | None
    saved_tensor_hooks: bool  # as within a checkpoint

    @staticmethod
    def current(device: torch.device) -> "Mode":
        return Mode(
            grad=torch.is_grad_enabled(),
            inference=torch.is_inference_mode_enabled(),
            autocast=autocast_dtype(device.type),
            saved_tensor_hooks=compat.may_have_saved_tensor_hooks(),
        )

    @contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        current = Mode.current(device)
        if self == current:
            yield
            return
        hides_saved_tensors = current.saved_tensor_hooks and not self.saved_tensor_hooks
        with (
            hidden_from_checkpoints() if hides_saved_tensors else nullcontext(),
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(device.type, self.autocast, enabled=self.autocast is not None),
        ):
            yield


def hidden_from_checkpoints() -> AbstractContextManager:
    """A context for ops that a checkpoint around them will not replay, and whose saved tensors it must not count."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


class Node:
    """A postponed op. It refers to other nodes and never to a `Deferred`, so those die when the module drops them."""

    def __init__(self, scope: "Scope", deferral: Deferral, mode: Mode, func: Callable, arguments: tuple) -> None:
        self.scope = scope
        self.term = deferral.term
        self.shape = torch.Size(deferral.shape)
        self.dtype = deferral.dtype
        self.compute = deferral.compute
        self.mode = mode
        self.func = func
        self.arguments = arguments  # (args, kwargs), with nodes for deferred tensors
        self.value: Tensor | None = None
        self.is_adopted = False  # see `real_value`
        self.has_users = False  # whether a later postponed op reads it

    def computed(self) -> Tensor:
        if self.value is None:
            with self.mode.restored(self.scope.device):
                value = None if self.compute is None else self.compute()
                self.value = self.replay(Node.computed) if value is None else value
            self.scope.note_computed(self.term)
        return self.value

    def peek(self) -> Tensor:
        """The value, without keeping it. For callers below autograd, whose result has no graph."""
        return self.replay(Node.peek) if self.value is None else self.value

    def replay(self, value_of: Callable[["Node"], Tensor]) -> Tensor:
        args, kwargs = mapped(value_of, Node, self.arguments)
        return self.func(*args, **kwargs)

    def reads(self, addresses: Set[int | None]) -> bool:
        """Whether its value, or one that it derives from, is in a storage at one of these `addresses`."""
        tensors = found(Tensor, (self.value, self.arguments))
        if any(address(x) in addresses for x in tensors):
            return True
        return any(parent.reads(addresses) for parent in found(Node, self.arguments))

    def forget_shortcuts(self) -> None:
        """Have it computed op by op, so that its graph passes through the tensors that the module has seen."""
        self.compute = None
        for parent in found(Node, self.arguments):
            parent.forget_shortcuts()


class Deferred(Tensor):
    """A tensor with a shape and a dtype, whose values are computed if an op asks for them."""

    node: Node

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
        operands = found(Deferred, (args, kwargs))
        return operands[0].node.scope.run(func, args, kwargs or {}, operands)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        """For TorchScript and C++, which go around `__torch_function__`."""
        if isinstance(args[0], Deferred) and func.overloadpacket.__name__.endswith("_"):
            raise RuntimeError(f"an accelerated module cannot run {func} in place from TorchScript or C++")
        args, kwargs = mapped(lambda x: x.node.peek(), Deferred, (args, kwargs or {}))
        return func(*args, **kwargs)


class Bridge(torch.autograd.Function):
    """Gives a `Deferred` its op's gradient. A custom `autograd.Function` links to it, and not to its value."""

    @staticmethod
    def forward(ctx: Any, node: Node, *operands: Tensor) -> Tensor:
        ctx.node = node
        return placeholder(node)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        node: Node = ctx.node
        operands = []

        def own_alias(x: Tensor | Node) -> Tensor:
            x = x.computed() if isinstance(x, Node) else x
            operands.append(x.view_as(x))  # so that no path between two operands is counted
            return operands[-1]

        with node.mode.restored(node.scope.device):
            args, kwargs = mapped(own_alias, (Tensor, Node), node.arguments)
            output = node.func(*args, **kwargs)
        needed = [x for x in operands if x.requires_grad]
        create_graph = torch.is_grad_enabled()
        grads = iter(torch.autograd.grad(output, needed, grad_output, create_graph=create_graph, allow_unused=True))
        return None, *(next(grads) if x.requires_grad else None for x in operands)


class _Adopt(torch.autograd.Function):
    """The value of a `Deferred`, whose gradient goes to the `Deferred` itself."""

    @staticmethod
    def forward(ctx: Any, x: Deferred) -> Tensor:
        return x.node.computed().detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output


def real_value(x: Deferred) -> Tensor:
    """The real tensor that `x` stands for.

    A custom `autograd.Function` that returns `x`, as a reentrant checkpoint may, gives its graph to `x` alone. The
    value then has to adopt that graph.
    """
    node = x.node
    own_grad_fn = Tensor.__torch_function__(Tensor.grad_fn.__get__, (), (x,))  # type: ignore[union-attr]
    if own_grad_fn is not None and getattr(own_grad_fn, "node", None) is not node and not node.is_adopted:
        with torch.enable_grad():
            node.value = _Adopt.apply(x)
        node.mode = node.mode._replace(grad=True)
        node.term = None
        node.is_adopted = True
    return node.computed()


def rectify_in_place(x: Deferred, rectified: Deferral) -> Deferred | None:
    """Make `x` stand for its own ReLU. None if a view or a postponed op may still need it as it is."""
    node = x.node
    if node.value is not None or node.has_users:
        return None
    func = node.func
    node.func = lambda *args, **kwargs: func(*args, **kwargs).relu()
    node.term = rectified.term
    node.compute = rectified.compute
    return x


def placeholder(node: Node) -> Deferred:
    """It has one element of storage, which nothing reads."""
    strides = (0,) * len(node.shape)
    x = torch.empty_strided(node.shape, strides, dtype=node.dtype, device=node.scope.device).as_subclass(Deferred)
    x.node = node
    return x


def is_plain(x: object) -> bool:
    """Whether it is a real tensor, of no subclass that might give ops another meaning."""
    return type(x) in _PLAIN_TYPES


def skip_idle_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    """The rule for `functional.dropout`."""
    return x if p == 0 or not training else None
