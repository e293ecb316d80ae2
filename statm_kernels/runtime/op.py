"""The one way to define an op: its reference, its kernels, and the autograd node that joins them.

An op is a folder in `ops/`:

    op.py                 the function that layers call, and a subclass of `FusedOp` or `Shortcut`
    reference.py          what it computes, in plain PyTorch
    <backend>_backend.py  a class `Kernels`, for "triton" or "cpp"
    small_call.py         if it has Triton kernels, the call on which `first_use.py` checks them

The first eager call of a layout is checked and given a `Plan`. Later calls find that plan and run its kernels.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from statm_kernels.runtime import backend, compat, first_use, paths, recycled_memory
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.first_use import KernelRefusedError
from statm_kernels.runtime.layout_cache import LayoutCache, Tensors
from statm_kernels.runtime.op_case import OpCase, least_precise
from statm_kernels.runtime.small_case import SmallInput, like

InputsT = TypeVar("InputsT", bound=tuple)
OptionsT = TypeVar("OptionsT", bound=tuple)
# From an eager call's inputs to its outputs.
Route = Callable[[Tensors], Sequence[Tensor]]


class Kernels(Protocol):
    """A backend's kernels, built as `Kernels(inputs, options, training)` for inputs of one layout.

    They fill buffers that the caller allocates. Tensors come in the order of the op's `inputs_type`.
    """

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor], /) -> None:
        """Fill `outputs`, and `saved`, which is empty unless training."""

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors, /
    ) -> None:
        """Fill each of `grad_inputs` that is not None."""


class Op(ABC, Generic[InputsT, OptionsT]):
    """A function from optional tensors and plain options, each a named tuple, to a list of tensors.

    Attributes:
        name: in snake case. It also names the op's autograd node.
        inputs_type, options_type: the two named tuples.
        kernels: the backends that have a module `<backend>_backend` beside the subclass.
        min_recycled_bytes: the size from which its gradients on a CPU come from `recycled_memory`.
    """

    name: str
    inputs_type: Callable[..., InputsT]
    options_type: Callable[..., OptionsT]
    kernels: tuple[str, ...] = backend.KERNEL_BACKENDS
    min_recycled_bytes = recycled_memory.LARGE_BYTES

    # What each op defines

    @abstractmethod
    def reference(self, inputs: InputsT, options: OptionsT) -> list[Tensor]:
        """The meaning of the op, in plain PyTorch."""

    @abstractmethod
    def outputs(self, inputs: InputsT, options: OptionsT) -> list[Buffer]:
        """What the op returns."""

    def unsupported_reason(self, inputs: InputsT, options: OptionsT) -> str | None:
        """What in this call is beyond the kernels, if anything."""
        return None

    def saved(self, inputs: InputsT, options: OptionsT, backend_name: str) -> list[Buffer]:
        """What the forward kernel saves for the backward kernel, besides the inputs."""
        return []

    def grad_inputs(self, inputs: InputsT) -> list[Buffer | None]:
        """The gradients that the backward kernel writes."""
        return [Buffer(x.shape, x.dtype) if x is not None and x.is_floating_point() else None for x in inputs]

    def saves_outputs(self, options: OptionsT) -> bool:
        """Whether the backward kernel also needs the outputs, as a ReLU's does. They come last in `saved`."""
        return False

    def in_kernel_layout(self, inputs: InputsT) -> InputsT:
        """`inputs`, with a copy in place of each that the kernels cannot read. By default they need dense rows."""
        return self.inputs_type(*map(_with_dense_rows, inputs))

    def small_call(self, inputs: InputsT, options: OptionsT) -> tuple[tuple[SmallInput, ...], OptionsT]:
        """The inputs and options of a cheap call that takes the same Triton binaries. By default, of the same sizes."""
        return tuple(map(like, inputs)), options

    # What `FusedOp` and `Shortcut` define

    @abstractmethod
    def __call__(self, inputs: Tensors, options: tuple) -> Sequence[Tensor]:
        """Run the op. Plain tuples will do for the named ones."""

    @abstractmethod
    def select_backend(self, inputs: InputsT, options: OptionsT, request: str | None = None) -> str:
        """The backend for this call. `request` is as for `backend.select_backend`."""

    @abstractmethod
    def run_reference(self, inputs: Tensors, options: OptionsT) -> list[Tensor]:
        """The reference, as the op's caller sees it."""

    @abstractmethod
    def needs_reference_grads(self, grad_outputs: Sequence[Tensor]) -> bool:
        """Whether the running backward pass is one that the kernels cannot do."""

    def cast(self, inputs: InputsT) -> InputsT:
        """`inputs` after autocast."""
        return inputs

    def slow_reference_reason(self, inputs: InputsT, options: OptionsT) -> str | None:
        """Why this call runs the reference, where that is slower than the op can be."""
        return None

    # The mechanism

    def __init__(self) -> None:
        self._routes: LayoutCache[Route] = LayoutCache()
        self._plans: LayoutCache[Plan] = LayoutCache()
        # A subclass for each op, so that profiles and `grad_fn` show its name.
        node = type(self.name.title().replace("_", ""), (_KernelFunction,), {})
        self._apply = compat.bare_apply(node)

    def _route(self, tensors: Tensors, values: tuple) -> Route:
        """The shortest way through an eager call of this layout, which skips the dispatcher."""
        inputs = self.inputs_type(*tensors)
        options = self.options_type(*values)
        prepared = self.cast(inputs)
        backend_name = self.select_backend(prepared, options)
        if backend_name == "reference":
            return partial(self._run_without_kernels, options)
        prepared = self.in_kernel_layout(prepared)
        if any(before is not after for before, after in zip(inputs, prepared, strict=True)):
            return lambda tensors: self(self.in_kernel_layout(self.cast(self.inputs_type(*tensors))), values)
        plan = Plan(self, inputs, options, backend_name, training=any_needs_grad(inputs))
        if backend_name == "triton":
            return partial(self._run_unless_refused, plan)
        if plan.training:
            return lambda tensors: self._apply(plan, *tensors)
        return plan.infer

    def _run_without_kernels(self, options: OptionsT, tensors: Tensors) -> list[Tensor]:
        if paths.is_recording() and (reason := self.slow_reference_reason(self.inputs_type(*tensors), options)):
            paths.note(None, f"{self.name} on reference", reason)
        return self.run_reference(tensors, options)

    def _run_unless_refused(self, plan: "Plan", tensors: Tensors) -> Sequence[Tensor]:
        try:
            return self._apply(plan, *tensors) if plan.training else plan.forward(tensors)[0]
        except KernelRefusedError as refusal:
            self.refused(refusal)
        return self.run_reference(tensors, plan.options)

    def refused(self, refusal: KernelRefusedError) -> None:
        """Say that the reference stands in for kernels that have failed their check."""
        backend.fall_back(str(refusal))
        paths.note(None, f"{self.name} on reference", str(refusal))

    def plan(self, inputs: InputsT, options: OptionsT, backend_name: str, training: bool) -> "Plan":
        """The plan for a call whose backend is already chosen, and whose inputs are in the kernels' layout."""
        make = partial(self._new_plan, inputs, options, backend_name, training)
        if first_use.trial is not None and first_use.current_trial():
            return make()  # kernels may divide a check's work in a way of its own, which no user's call must inherit
        plan = self._plans.get(inputs, (options, backend_name, training), lambda *_: make(), below_dispatcher=True)
        assert plan is not None
        return plan

    def _new_plan(self, inputs: InputsT, options: OptionsT, backend_name: str, training: bool) -> "Plan":
        return Plan(self, inputs, options, backend_name, training)

    def reference_grads(
        self, inputs: Tensors, options: OptionsT, grad_outputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The inputs' gradients, from a second forward pass on the reference. They can be differentiated again."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), compat.autocast_disabled():
            # Aliases, so that a tensor passed in two roles gets each role's gradient once.
            aliases = [x.view_as(x) if x is not None and x.requires_grad else x for x in inputs]
            outputs = self.run_reference(aliases, options)
        differentiable = [index for index, out in enumerate(outputs) if out.requires_grad]
        grads = torch.autograd.grad(
            [outputs[index] for index in differentiable],
            [x for x in aliases if x is not None and x.requires_grad],
            [grad_outputs[index] for index in differentiable],
            create_graph=create_graph,
            materialize_grads=True,
        )
        remaining = iter(grads)
        return [next(remaining) if x is not None and x.requires_grad else None for x in aliases]


class Plan:
    """A checked call on a backend's kernels, ready to repeat on any tensors of the same layout.

    Its methods raise `KernelRefusedError` if the kernels have not passed their check; see `first_use.py`.
    """

    def __init__(self, op: Op, inputs: tuple, options: tuple, backend_name: str, training: bool) -> None:
        self.op = op
        self.options: Any = options
        self.backend_name = backend_name
        self.training = training
        self.tf32 = compat.matmul_uses_tf32()
        self.input_count = len(inputs)
        self.saves_outputs = op.saves_outputs(options)

        device = first_tensor(inputs).device
        self._gpu = device.index if device.type == "cuda" else None
        outputs = op.outputs(inputs, options)
        saved = op.saved(inputs, options, backend_name) if training else []
        grads = op.grad_inputs(inputs) if training else []
        self._output_formats = [buffer.memory_format for buffer in outputs]
        self._output_allocators = [buffer.allocator(device) for buffer in outputs]
        self._saved_allocators = [buffer.allocator(device) for buffer in saved]
        self._grad_allocators = [
            None if buffer is None else buffer.allocator(device, op.min_recycled_bytes) for buffer in grads
        ]

        package = type(op).__module__.rpartition(".")[0]
        module = importlib.import_module(f"{package}.{backend_name}_backend")
        self._kernels: Kernels = module.Kernels(inputs, options, training)
        self._check: first_use.Check | None = None
        if backend_name == "triton":
            dtype = least_precise(x.dtype for x in (*inputs, *outputs) if x is not None)
            self._check = first_use.check_for(OpCase(op, *op.small_call(inputs, options), dtype, training), device)

    def infer(self, inputs: Tensors) -> list[Tensor]:
        """The outputs alone."""
        outputs, _ = self.forward(inputs)
        return outputs

    def forward(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what the kernels saved for `backward`."""
        if self._gpu is not None and self._gpu != compat.current_cuda_device():
            with torch.cuda.device(self._gpu):
                return self.forward(inputs)
        if self._check is not None and not self._check.passed:
            self._check.require()
        outputs = [allocate() for allocate in self._output_allocators]
        saved = [allocate() for allocate in self._saved_allocators] if self._saved_allocators else []
        if paths.is_watched():
            with paths.running(self.op.name, self.backend_name):
                self._kernels.forward(inputs, outputs, saved)
        else:
            self._kernels.forward(inputs, outputs, saved)
        return outputs, saved

    def backward(self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: Sequence[Tensor]) -> list[Tensor | None]:
        """A gradient or None for each input."""
        if self._gpu is not None and self._gpu != compat.current_cuda_device():
            with torch.cuda.device(self._gpu):
                return self.backward(inputs, saved, grad_outputs)
        if self._check is not None and not self._check.passed:
            self._check.require()
        formats = zip(grad_outputs, self._output_formats, strict=True)
        dense_grad_outputs = [grad.contiguous(memory_format=memory_format) for grad, memory_format in formats]
        grad_inputs = [None if allocate is None else allocate() for allocate in self._grad_allocators]
        if paths.is_watched():
            with paths.running(f"{self.op.name}_backward", self.backend_name):
                self._kernels.backward(inputs, saved, dense_grad_outputs, grad_inputs)
        else:
            self._kernels.backward(inputs, saved, dense_grad_outputs, grad_inputs)
        return grad_inputs


class _Context(Protocol):
    """Autograd's `ctx`, with what `_KernelFunction` puts on it."""

    plan: Plan
    may_be_repacked: bool
    saved_tensors: tuple[Any, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, plan: Plan, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = plan.forward(inputs)
        if plan.saves_outputs:
            saved += outputs
        ctx.plan = plan
        ctx.may_be_repacked = compat.may_have_saved_tensor_hooks()
        ctx.save_for_backward(*inputs, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: _Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        op = plan.op
        tensors = ctx.saved_tensors
        inputs = tensors[: plan.input_count]
        saved = tensors[plan.input_count :]
        if op.needs_reference_grads(grad_outputs):
            return None, *op.reference_grads(inputs, plan.options, grad_outputs)
        # Saved-tensor hooks, such as `save_on_cpu`, may hand the inputs back in another layout. TF32 has its own tiles.
        if ctx.may_be_repacked or (plan.backend_name == "triton" and plan.tf32 != compat.matmul_uses_tf32()):
            with torch.enable_grad():  # so that a copy still says whether it needs a gradient
                inputs = op.in_kernel_layout(op.inputs_type(*inputs))
            plan = op.plan(inputs, plan.options, plan.backend_name, training=True)
        try:
            return None, *plan.backward(inputs, saved, grad_outputs)
        except KernelRefusedError as refusal:
            op.refused(refusal)
        return None, *op.reference_grads(inputs, plan.options, grad_outputs)


def beyond_kernels(grad_outputs: Tensors) -> bool:
    """Whether this backward pass is to be differentiated again, or runs under vmap."""
    return torch.is_grad_enabled() or any(grad is not None and not compat.has_storage(grad) for grad in grad_outputs)


def any_needs_grad(inputs: Tensors) -> bool:
    """Whether autograd would record an op on these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def first_tensor(inputs: Tensors) -> Tensor:
    """The first that is not None, which sets an op's device and dtype."""
    return next(x for x in inputs if x is not None)


def _with_dense_rows(x: Tensor | None) -> Tensor | None:
    """`x`, copied if its last axis is strided."""
    if x is None or x.ndim == 0 or x.shape[-1] <= 1 or x.stride(-1) == 1 or x.numel() == 0:
        return x
    return x.contiguous()
