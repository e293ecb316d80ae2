"""What every fused op shares: choice of backend, autograd, torch.library registration and a thin eager path."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from statm_kernels.runtime import backend
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import LayoutCache, Tensors, autocast_dtype, is_transformed

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str", float | None: "float?"}


class Kernels(Protocol):
    """A backend's kernels, prepared for inputs of one layout. They fill buffers that the caller allocates."""

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None: ...

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None: ...


class FusedOp(ABC):
    """An op on optional tensors and plain values, each given as a named tuple, that gives a tensor list.

    The kernels are the class `Kernels(inputs, options, training)` of the module `<backend>_backend` beside the
    subclass. Floating-point inputs are differentiable and share one dtype. Three ops are registered: `statm::<name>`,
    which checks its arguments and picks a backend, and below it `<name>_forward` and `<name>_backward`.
    """

    name: str
    inputs_type: Any
    options_type: Any

    @abstractmethod
    def check(self, inputs: Any, options: Any) -> None:
        """Raise if the arguments are wrong."""

    @abstractmethod
    def reference(self, inputs: Any, options: Any) -> list[Tensor]:
        """The meaning of the op, in plain PyTorch."""

    @abstractmethod
    def obstacle(self, inputs: Any, options: Any) -> str | None:
        """What in this valid call is beyond the kernels, if anything."""

    @abstractmethod
    def outputs(self, inputs: Any, options: Any) -> list[Buffer]:
        """What the op returns."""

    def kept(self, inputs: Any, options: Any, backend_name: str) -> list[Buffer]:
        """What a training forward pass writes down for the backward pass."""
        return []

    def __init__(self) -> None:
        self._routes, self._plans = LayoutCache(), LayoutCache()
        self._register()
        self.registered = getattr(torch.ops.statm, self.name).default

    def __call__(self, inputs: tuple, options: tuple) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            route = self._routes.get(inputs, options, self._route)
            if route is not None:
                return route(inputs)
            for name, x in zip(self.inputs_type._fields, inputs, strict=True):
                if not isinstance(x, Tensor | None):
                    raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
            if is_transformed():
                return self._compose(*inputs, *options, backend.requested)
        return self.registered(*inputs, *options, backend.requested)

    def _route(self, tensors: tuple, values: tuple) -> Callable[[tuple], Sequence[Tensor]]:
        """The shortest way through an eager call, which skips the dispatcher."""
        inputs, options = self.inputs_type(*tensors), self.options_type(*values)
        if any(a is not b for a, b in zip(inputs, _conform(inputs), strict=True)):
            return lambda given: self(_conform(given), values)
        backend_name = self._choose(inputs, options, backend.requested)
        if backend_name == "reference":
            return lambda given: self._run_reference(given, options)
        plan = _Plan(self, inputs, options, backend_name, any_needs_grad(inputs))
        if plan.training:
            return lambda given: _apply_eager(plan, *given)
        return lambda given: plan.forward(given)[0]

    def _choose(self, inputs: Any, options: Any, wanted: str) -> str:
        named = [(name, x) for name, x in zip(inputs._fields, inputs, strict=True) if x is not None]
        self.check(inputs, options)
        lead_name, lead = named[0]
        for name, x in named:
            if x.device != lead.device:
                raise ValueError(f"{name} is on {x.device}, but {lead_name} is on {lead.device}")
            if x.is_floating_point() and x.dtype != lead.dtype:
                raise TypeError(f"{name} is {x.dtype}, but {lead_name} is {lead.dtype}")
        if lead.dtype not in KERNEL_DTYPES:
            obstacle: str | None = f"the kernels take float32, float16 and bfloat16, not {lead.dtype}"
        elif is_transformed():
            obstacle = "the kernels do not support torch.func transforms or forward-mode derivatives"
        else:
            obstacle = self.obstacle(inputs, options)
        return backend.choose(wanted, lead.device, obstacle)

    def _run_reference(self, inputs: Tensors, options: Any) -> list[Tensor]:
        """The reference, accumulating in float32 or better as the kernels do."""
        dtype = _first(inputs).dtype
        wide = torch.promote_types(dtype, torch.float32)
        with torch._C._DisableAutocast():
            widened = (x.to(wide) if x is not None and x.is_floating_point() else x for x in inputs)
            return [out.to(dtype).contiguous() for out in self.reference(self.inputs_type(*widened), options)]

    def _reference_grads(self, inputs: Tensors, options: Any, output_grads: Sequence[Tensor]) -> list[Tensor | None]:
        """Input gradients for a backward pass that is `beyond_kernels`."""
        backend.announce_fallback("the kernels have no second derivatives (create_graph=True) and no batched gradients")
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases, so that a tensor passed in two roles gets each role's gradient once.
            aliases = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
            outputs = self._run_reference(aliases, options)
        live = [(out, grad) for out, grad in zip(outputs, output_grads, strict=True) if out.requires_grad]
        wanted = [x for x in aliases if x is not None and x.requires_grad]
        grads = iter(
            torch.autograd.grad(
                [out for out, _ in live], wanted, [grad for _, grad in live], create_graph=again, materialize_grads=True
            )
        )
        return [next(grads) if x is not None and x.requires_grad else None for x in aliases]

    def _split(self, arguments: Sequence) -> tuple[Any, Any, Sequence]:
        tensors = len(self.inputs_type._fields)
        end = tensors + len(self.options_type._fields)
        return self.inputs_type(*arguments[:tensors]), self.options_type(*arguments[tensors:end]), arguments[end:]

    def _compose(self, *arguments: Any) -> list[Tensor]:
        given, options, (wanted,) = self._split(arguments)
        inputs = self.inputs_type(*_conform(given))
        backend_name = self._choose(inputs, options, wanted)
        if backend_name == "reference":
            return self._run_reference(inputs, options)
        results = getattr(torch.ops.statm, f"{self.name}_forward")(
            *inputs, *options, backend_name, any_needs_grad(inputs)
        )
        return results[: len(self.outputs(inputs, options))]

    def _plan(self, inputs: Any, options: Any, backend_name: str, training: bool) -> "_Plan":
        def make(*_: Any) -> _Plan:
            if self._choose(inputs, options, backend_name) == "reference":
                raise ValueError(f"{self.name}_forward runs kernels only; call {self.name} for the reference")
            return _Plan(self, inputs, options, backend_name, training)

        return self._plans.get(inputs, (options, backend_name, training), make) or make()

    def _register(self) -> None:
        tensors = [f"Tensor? {name}" for name in self.inputs_type._fields]
        values = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in self.options_type.__annotations__.items()]
        shared = ", ".join([*tensors, *values, "str backend"])
        public, forward, backward = (f"statm::{self.name}{suffix}" for suffix in ("", "_forward", "_backward"))
        tags = (torch.Tag.pt2_compliant_tag,)
        torch.library.define(public, f"({shared}) -> Tensor[]", tags=tags)
        torch.library.define(forward, f"({shared}, bool training) -> Tensor[]", tags=tags)
        torch.library.define(backward, f"({shared}, Tensor[] kept, Tensor[] output_grads) -> Tensor[]", tags=tags)
        torch.library.impl(public, "CompositeImplicitAutograd", self._compose)
        torch.library.impl(forward, "default", self._forward)
        torch.library.impl(backward, "default", self._backward)
        torch.library.register_fake(forward, self._fake_forward)
        torch.library.register_fake(backward, self._fake_backward)
        torch.library.register_autograd(forward, self._differentiate, setup_context=self._save)

    def _forward(self, *arguments: Any) -> list[Tensor]:
        given, options, (backend_name, training) = self._split(arguments)
        inputs = self.inputs_type(*map(_dense_rows, given))
        outputs, kept = self._plan(inputs, options, backend_name, training).forward(inputs)
        return outputs + kept

    def _backward(self, *arguments: Any) -> list[Tensor]:
        given, options, (backend_name, kept, output_grads) = self._split(arguments)
        inputs = self.inputs_type(*map(_dense_rows, given))
        expected = self.kept(inputs, options, backend_name) + self.outputs(inputs, options)
        if [Buffer(x.shape, x.dtype) for x in kept + output_grads] != expected:
            raise ValueError(f"kept and output_grads must be {expected}")
        plan = self._plan(inputs, options, backend_name, True)
        return [
            grad for grad in plan.backward(inputs, [x.contiguous() for x in kept], output_grads) if grad is not None
        ]

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        inputs, options, (backend_name, training) = self._split(arguments)
        buffers = self.outputs(inputs, options) + (self.kept(inputs, options, backend_name) if training else [])
        return [_first(inputs).new_empty(shape, dtype=dtype) for shape, dtype in buffers]

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in self._split(arguments)[0] if x is not None and x.is_floating_point()]

    def _save(self, ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
        tensors, ctx.options, (ctx.backend_name, _) = self._split(inputs)
        ctx.output_count = len(self.outputs(tensors, ctx.options))
        ctx.mark_non_differentiable(*output[ctx.output_count :])
        ctx.save_for_backward(*tensors, *output[ctx.output_count :])

    def _differentiate(self, ctx: Any, result_grads: list[Tensor]) -> tuple:
        saved, count = ctx.saved_tensors, len(self.inputs_type._fields)
        inputs, kept, output_grads = saved[:count], saved[count:], result_grads[: ctx.output_count]
        if torch.is_grad_enabled():
            grads = self._reference_grads(inputs, ctx.options, output_grads)
        else:
            backward = getattr(torch.ops.statm, f"{self.name}_backward")
            found = iter(backward(*inputs, *ctx.options, ctx.backend_name, kept, output_grads))
            grads = [next(found) if x is not None and x.is_floating_point() else None for x in inputs]
        return *grads, *[None] * (len(ctx.options) + 2)


class _Plan:
    """A checked call, ready to repeat on any tensors of the same layout."""

    def __init__(self, op: FusedOp, inputs: Any, options: Any, backend_name: str, training: bool) -> None:
        self.op, self.options, self.backend_name, self.training = op, options, backend_name, training
        self.input_count = len(inputs)
        device = _first(inputs).device
        self._card = device.index if device.type == "cuda" else None
        self._outputs = [buffer.allocator(device) for buffer in op.outputs(inputs, options)]
        self._kept = [buffer.allocator(device) for buffer in op.kept(inputs, options, backend_name) if training]
        self._grads = [
            Buffer(x.shape, x.dtype).allocator(device) if x is not None and x.is_floating_point() else None
            for x in inputs
        ]
        package = type(op).__module__.rpartition(".")[0]
        module = importlib.import_module(f"{package}.{backend_name}_backend")
        self._kernels: Kernels = module.Kernels(inputs, options, training)

    def forward(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        if self._card is not None and self._card != torch._C._cuda_getDevice():
            with torch.cuda.device(self._card):
                return self.forward(inputs)
        outputs = [allocate() for allocate in self._outputs]
        kept = [allocate() for allocate in self._kept] if self._kept else []
        self._kernels.forward(inputs, outputs, kept)
        return outputs, kept

    def backward(self, inputs: Tensors, kept: Sequence[Tensor], output_grads: Sequence[Tensor]) -> list[Tensor | None]:
        if self._card is not None and self._card != torch._C._cuda_getDevice():
            with torch.cuda.device(self._card):
                return self.backward(inputs, kept, output_grads)
        grads = [None if allocate is None else allocate() for allocate in self._grads]
        self._kernels.backward(inputs, kept, [grad.contiguous() for grad in output_grads], grads)
        return grads


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, kept = plan.forward(inputs)
        ctx.plan = plan
        ctx.hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        ctx.save_for_backward(*inputs, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple:
        plan, saved = ctx.plan, ctx.saved_tensors
        inputs, kept = saved[: plan.input_count], saved[plan.input_count :]
        if beyond_kernels(output_grads):
            return None, *plan.op._reference_grads(inputs, plan.options, output_grads)
        if ctx.hooked:
            # Saved-tensor hooks, such as `save_on_cpu`, may hand the inputs back in another layout.
            inputs = plan.op.inputs_type(*map(_dense_rows, inputs))
            plan = plan.op._plan(inputs, plan.options, plan.backend_name, True)
        return None, *plan.backward(inputs, kept, output_grads)


def beyond_kernels(output_grads: Tensors) -> bool:
    """Whether this backward pass is to be differentiated again, or runs under vmap."""
    return torch.is_grad_enabled() or any(grad is not None and not torch._C._has_storage(grad) for grad in output_grads)


def bare_apply(function: Any) -> Callable:
    """`Function.apply` spends microseconds on torch.func, which `LayoutCache` has already ruled out."""
    return super(torch.autograd.Function, function).apply


_apply_eager = bare_apply(_Eager)


def _first(inputs: Tensors) -> Tensor:
    return next(x for x in inputs if x is not None)


def any_needs_grad(inputs: Tensors) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def _dense_rows(x: Tensor | None) -> Tensor | None:
    """The kernels take any strides but the last."""
    return x if x is None or x.ndim == 0 or x.shape[-1] <= 1 or x.stride(-1) == 1 or x.numel() == 0 else x.contiguous()


def _conform(inputs: Tensors) -> tuple:
    """The inputs after autocast, in a layout that the kernels read."""
    cast = (
        x.to(autocast_dtype(x.device.type) or x.dtype) if x is not None and x.dtype in KERNEL_DTYPES else x
        for x in inputs
    )
    return tuple(map(_dense_rows, cast))
