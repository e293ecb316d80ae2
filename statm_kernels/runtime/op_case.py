"""The small case of any op: its kernels and its reference, forward and in training backward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.small_case import Random, Results, SmallInput, seeded_generator, to_gpu

if TYPE_CHECKING:
    from statm_kernels.runtime.op import Op


@dataclass(frozen=True)
class OpCase:
    """A `SmallCase`, from what `Op.small_call` gave."""

    op: "Op"
    inputs: tuple[SmallInput, ...]
    options: tuple
    dtype: torch.dtype
    training: bool

    @property
    def name(self) -> str:
        return self.op.name

    def on_kernels(self, device: torch.device) -> Results:
        tensors, grad_outputs = self._draw()
        inputs = self.op.inputs_type(*(None if x is None else to_gpu(x, device) for x in tensors))
        inputs = self.op.in_kernel_layout(self._as_leaves(inputs))
        plan = self.op.plan(inputs, self.options, "triton", self.training)
        with torch.no_grad():
            outputs, saved = plan.forward(inputs)
            if not self.training:
                return self._named(outputs, [])
            if plan.saves_outputs:
                saved += outputs
            return self._named(outputs, plan.backward(inputs, saved, [to_gpu(x, device) for x in grad_outputs]))

    def on_reference(self, dtype: torch.dtype) -> Results:
        tensors, grad_outputs = self._draw()
        inputs = self._as_leaves([x.to(dtype) if x is not None and x.is_floating_point() else x for x in tensors])
        outputs = self.op.reference(inputs, self.options)
        if self.training:
            pairs = zip(outputs, grad_outputs, strict=True)
            torch.stack([(out * grad.to(out.dtype)).sum() for out, grad in pairs]).sum().backward()
        return self._named(outputs, [None if x is None else x.grad for x in inputs])

    def _draw(self) -> tuple[Tensors, list[Tensor]]:
        """The inputs, and the gradients of the outputs."""
        generator = seeded_generator()
        inputs = self.op.inputs_type(*(None if x is None else x.make(generator) for x in self.inputs))
        outputs = self.op.outputs(inputs, self.options) if self.training else []
        return inputs, [Random(tuple(out.shape), out.dtype).make(generator) for out in outputs]

    def _as_leaves(self, inputs: Tensors) -> Any:
        leaves = (x if x is None else x.requires_grad_(self.training and x.is_floating_point()) for x in inputs)
        return self.op.inputs_type(*leaves)

    def _named(self, outputs: Sequence[Tensor], grads: Tensors) -> Results:
        names = getattr(self.op.inputs_type, "_fields", [f"input {index}" for index in range(len(self.inputs))])
        results = {f"output {index}": out.detach() for index, out in enumerate(outputs)}
        return results | {f"the gradient of {name}": x for name, x in zip(names, grads, strict=False) if x is not None}


def least_precise(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of those that are floating-point."""
    return max((dtype for dtype in dtypes if dtype.is_floating_point), key=lambda dtype: torch.finfo(dtype).eps)
