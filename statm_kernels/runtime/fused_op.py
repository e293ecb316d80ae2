"""Ops that are registered with torch.library, so that torch.compile, torch.export and dispatch modes see them."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, get_type_hints

import torch
from torch import Tensor

from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.first_use import KernelRefusedError
from statm_kernels.runtime.layout_cache import Tensors, autocast_dtype
from statm_kernels.runtime.op import InputsT, Op, OptionsT, Plan, any_needs_grad, beyond_kernels, first_tensor
from statm_kernels.runtime.small_case import ReferenceTensor

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str", float | None: "float?"}
_NO_KERNEL_GRADS = "the kernels have no second derivatives (create_graph=True) and no batched gradients"
# Calls of a `<name>_forward` whose kernel was refused. The reference saves nothing for a backward kernel.
_unsaved_calls: set[Hashable] = set()


class _Context(Protocol):
    """Autograd's `ctx` for `<name>_forward`, with what `FusedOp` puts on it."""

    options: Any
    backend_name: str
    output_count: int
    saved_tensors: tuple[Tensor, ...]

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class FusedOp(Op[InputsT, OptionsT]):
    """An op whose kernels are expected to run, so that falling back to the reference warns.

    Floating-point inputs are differentiable and share one dtype, which autocast sets. Three ops are registered:
    `statm::<name>`, which checks its arguments and picks a backend, and below it `<name>_forward` and
    `<name>_backward`. Each takes the inputs, the options and a backend's name. Plain eager calls skip all three.
    """

    @abstractmethod
    def check(self, inputs: InputsT, options: OptionsT) -> None:
        """Raise if the arguments are wrong."""

    def __init__(self) -> None:
        super().__init__()
        self._input_names = list(get_type_hints(self.inputs_type))
        self._option_types = get_type_hints(self.options_type)
        self._register()
        self.registered = getattr(torch.ops.statm, self.name).default
        self._forward_op = getattr(torch.ops.statm, f"{self.name}_forward").default
        self._backward_op = getattr(torch.ops.statm, f"{self.name}_backward").default

    def __call__(self, inputs: Tensors, options: tuple) -> Sequence[Tensor]:
        if not torch.compiler.is_compiling():
            route = self._routes.get(inputs, options, self._route)
            if route is not None:
                return route(inputs)
            for name, x in zip(self._input_names, inputs, strict=True):
                if not isinstance(x, Tensor | None):
                    raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
            if any(isinstance(x, ReferenceTensor) for x in inputs):
                return self.reference(self.inputs_type(*inputs), self.options_type(*options))
            if compat.is_transformed() or torch.onnx.is_in_onnx_export():
                return self._compose(*inputs, *options, backend.requested)
            if not compat.PRIVATE_API:
                # The dispatcher would turn a wrong option, such as a tensor for a number, into a valid one.
                self.check(self.inputs_type(*inputs), self.options_type(*options))
        return self.registered(*inputs, *options, backend.requested)

    def select_backend(self, inputs: InputsT, options: OptionsT, request: str | None = None) -> str:
        self.check(inputs, options)
        self._check_devices_and_dtypes(inputs)
        reason = self._beyond_kernels(inputs, options)
        return backend.select_backend(first_tensor(inputs).device, reason, kernels=self.kernels, request=request)

    def slow_reference_reason(self, inputs: InputsT, options: OptionsT) -> str | None:
        return backend.reference_reason(first_tensor(inputs).device) or self._beyond_kernels(self.cast(inputs), options)

    def _beyond_kernels(self, inputs: InputsT, options: OptionsT) -> str | None:
        dtype = first_tensor(inputs).dtype
        if dtype not in KERNEL_DTYPES:
            return f"the kernels take float32, float16 and bfloat16, not {dtype}"
        if compat.is_transformed():
            return "the kernels do not support torch.func transforms or forward-mode derivatives"
        return self.unsupported_reason(inputs, options)

    def _check_devices_and_dtypes(self, inputs: InputsT) -> None:
        named = [(name, x) for name, x in zip(self._input_names, inputs, strict=True) if x is not None]
        first_name, first = named[0]
        for name, x in named:
            if x.device != first.device:
                raise ValueError(f"{name} is on {x.device}, but {first_name} is on {first.device}")
            if x.is_floating_point() and x.dtype != first.dtype:
                raise TypeError(f"{name} is {x.dtype}, but {first_name} is {first.dtype}")

    def cast(self, inputs: InputsT) -> InputsT:
        return self.inputs_type(*map(_autocast, inputs))

    def run_reference(self, inputs: Tensors, options: OptionsT) -> list[Tensor]:
        """The reference, accumulating in float32 or better as the kernels do."""
        inputs = self.in_kernel_layout(self.cast(self.inputs_type(*inputs)))
        dtype = first_tensor(inputs).dtype
        accumulate_dtype = torch.promote_types(dtype, torch.float32)
        with compat.autocast_disabled():
            precise = (x.to(accumulate_dtype) if x is not None and x.is_floating_point() else x for x in inputs)
            outputs = self.reference(self.inputs_type(*precise), options)
            return [out.to(dtype).contiguous() for out in outputs]

    def needs_reference_grads(self, grad_outputs: Sequence[Tensor]) -> bool:
        if not beyond_kernels(grad_outputs):
            return False
        backend.announce_fallback(_NO_KERNEL_GRADS)
        return True

    def _new_plan(self, inputs: InputsT, options: OptionsT, backend_name: str, training: bool) -> Plan:
        # Anyone may call `<name>_forward`, so it checks its arguments too.
        if self.select_backend(inputs, options, backend_name) == "reference":
            raise ValueError(f"{self.name}_forward runs kernels only; call {self.name} for the reference")
        return super()._new_plan(inputs, options, backend_name, training)

    # The registered ops, which get their arguments as one flat list

    def _register(self) -> None:
        tensors = [f"Tensor? {name}" for name in self._input_names]
        options = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in self._option_types.items()]
        shared = ", ".join([*tensors, *options, "str backend"])
        tags = (torch.Tag.pt2_compliant_tag,)

        public = f"statm::{self.name}"
        torch.library.define(public, f"({shared}) -> Tensor[]", tags=tags)
        torch.library.impl(public, "CompositeImplicitAutograd", self._compose)

        forward = f"{public}_forward"
        torch.library.define(forward, f"({shared}, bool training) -> Tensor[]", tags=tags)
        torch.library.impl(forward, "default", self._forward)
        torch.library.register_fake(forward, self._fake_forward)
        torch.library.register_autograd(forward, self._differentiate, setup_context=self._setup_context)

        backward = f"{public}_backward"
        torch.library.define(backward, f"({shared}, Tensor[] saved, Tensor[] grad_outputs) -> Tensor[]", tags=tags)
        torch.library.impl(backward, "default", self._backward)
        torch.library.register_fake(backward, self._fake_backward)

    def _split(self, arguments: Sequence[Any]) -> tuple[InputsT, OptionsT, Sequence[Any]]:
        """The inputs, the options, and the remaining arguments."""
        options_start = len(self._input_names)
        options_end = options_start + len(self._option_types)
        inputs = self.inputs_type(*arguments[:options_start])
        options = self.options_type(*arguments[options_start:options_end])
        return inputs, options, arguments[options_end:]

    def _compose(self, *arguments: Any) -> list[Tensor]:
        inputs, options, (request,) = self._split(arguments)
        if torch.onnx.is_in_onnx_export():  # ONNX knows only torch's own ops
            request = "reference"
        inputs = self.in_kernel_layout(self.cast(inputs))
        backend_name = self.select_backend(inputs, options, request)
        if backend_name == "reference":
            return self._run_without_kernels(options, inputs)
        outputs_and_saved = self._forward_op(*inputs, *options, backend_name, any_needs_grad(inputs))
        return outputs_and_saved[: len(self.outputs(inputs, options))]

    def _forward(self, *arguments: Any) -> list[Tensor]:
        inputs, options, (backend_name, training) = self._split(arguments)
        inputs = self.in_kernel_layout(inputs)
        try:
            outputs, saved = self.plan(inputs, options, backend_name, training).forward(inputs)
            return outputs + saved
        except KernelRefusedError as refusal:
            self.refused(refusal)
        # A graph that was traced before the check expects all the kernel's buffers.
        unused = self.saved(inputs, options, backend_name) if training else []
        if unused:
            _unsaved_calls.add(_call_key(self.name, inputs, options))
        zeros = [first_tensor(inputs).new_zeros(buffer.shape, dtype=buffer.dtype) for buffer in unused]
        return self.run_reference(inputs, options) + zeros

    def _backward(self, *arguments: Any) -> list[Tensor]:
        inputs, options, (backend_name, saved, grad_outputs) = self._split(arguments)
        inputs = self.in_kernel_layout(inputs)
        expected = self.saved(inputs, options, backend_name) + self.outputs(inputs, options)
        if [Buffer(x.shape, x.dtype) for x in saved + grad_outputs] != expected:
            raise ValueError(f"saved and grad_outputs must be {expected}")
        if not (_unsaved_calls and _call_key(self.name, inputs, options) in _unsaved_calls):
            plan = self.plan(inputs, options, backend_name, training=True)
            try:
                grads = plan.backward(inputs, [x.contiguous() for x in saved], grad_outputs)
                return [grad for grad in grads if grad is not None]
            except KernelRefusedError as refusal:
                self.refused(refusal)
        return self._backward_on_reference(inputs, options, grad_outputs)

    def _backward_on_reference(self, inputs: InputsT, options: OptionsT, grad_outputs: list[Tensor]) -> list[Tensor]:
        """By torch.func, since autograd is off inside a registered op."""

        def reference(floats: dict[int, Tensor]) -> list[Tensor]:
            return self.run_reference([floats.get(index, x) for index, x in enumerate(inputs)], options)

        floats = {index: x for index, x in enumerate(inputs) if x is not None and x.is_floating_point()}
        with compat.autocast_disabled():
            pull_back = torch.func.vjp(reference, floats)[1]
            (grads,) = pull_back(grad_outputs)
        return [grad.clone(memory_format=torch.contiguous_format) for grad in grads.values()]

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        inputs, options, (backend_name, training) = self._split(arguments)
        saved = self.saved(inputs, options, backend_name) if training else []
        buffers = self.outputs(inputs, options) + saved
        return [first_tensor(inputs).new_empty(buffer.shape, dtype=buffer.dtype) for buffer in buffers]

    def _fake_backward(self, *arguments: Any) -> list[Tensor]:
        inputs, _, _ = self._split(arguments)
        return [x.new_empty(x.shape) for x in inputs if x is not None and x.is_floating_point()]

    def _setup_context(self, ctx: _Context, inputs: tuple, output: list[Tensor]) -> None:
        tensors, options, (backend_name, _) = self._split(inputs)
        ctx.options = options
        ctx.backend_name = backend_name
        ctx.output_count = len(self.outputs(tensors, options))
        saved = output[ctx.output_count :]
        ctx.mark_non_differentiable(*saved)
        ctx.save_for_backward(*tensors, *saved)

    def _differentiate(self, ctx: _Context, grad_results: list[Tensor]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs = tensors[: len(self._input_names)]
        saved = tensors[len(self._input_names) :]
        grad_outputs = grad_results[: ctx.output_count]
        if self.needs_reference_grads(grad_outputs):
            grads = self.reference_grads(inputs, ctx.options, grad_outputs)
        else:
            computed = iter(self._backward_op(*inputs, *ctx.options, ctx.backend_name, saved, grad_outputs))
            grads = [next(computed) if x is not None and x.is_floating_point() else None for x in inputs]
        not_differentiable = (*ctx.options, "backend", "training")
        return *grads, *(None for _ in not_differentiable)


def _call_key(name: str, inputs: Tensors, options: tuple) -> Hashable:
    """What a forward pass has in common with its backward pass, whose tensors may be laid out otherwise."""
    return name, options, *(None if x is None else (x.shape, x.dtype) for x in inputs)


def _autocast(x: Tensor | None) -> Tensor | None:
    if x is None or x.dtype not in KERNEL_DTYPES:
        return x
    return x.to(autocast_dtype(x.device.type) or x.dtype)
