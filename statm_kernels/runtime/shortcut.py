"""Ops whose kernels stand in for torch's own in some eager calls: unless an op says otherwise, float32 on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels.runtime import backend
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.op import InputsT, Op, OptionsT, beyond_kernels


class Shortcut(Op[InputsT, OptionsT]):
    """An op whose reference is as good as a kernel, except in some eager calls.

    Every other call runs the reference without a warning, and torch checks its arguments. The op is not registered:
    compilers, tracers and autocast see torch's own ops. Only the gradients that are needed are computed.
    """

    kernels: tuple[str, ...] = ("cpp",)

    def __call__(self, inputs: Tensors, options: tuple) -> Sequence[Tensor]:
        route = None if torch.compiler.is_compiling() else self._routes.get(inputs, options, self._route)
        if route is None:
            return self.run_reference(inputs, self.options_type(*options))
        return route(inputs)

    def select_backend(self, inputs: InputsT, options: OptionsT, request: str | None = None) -> str:
        has_kernel = backend.runs_cpu_kernels(*inputs) and self.unsupported_reason(inputs, options) is None
        return "cpp" if has_kernel else "reference"

    def run_reference(self, inputs: Tensors, options: OptionsT) -> list[Tensor]:
        return self.reference(self.inputs_type(*inputs), options)

    def needs_reference_grads(self, grad_outputs: Sequence[Tensor]) -> bool:
        return (
            torch.compiler.is_compiling() or beyond_kernels(grad_outputs) or not backend.are_plain_eager(grad_outputs)
        )

    def grad_inputs(self, inputs: InputsT) -> list[Buffer | None]:
        return [Buffer(x.shape, x.dtype) if x is not None and x.requires_grad else None for x in inputs]
