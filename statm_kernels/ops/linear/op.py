"""`linear`: a linear layer on our matmul, which in float32 is twice as fast as torch's on AMD processors."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.linear.reference import linear_reference
from statm_kernels.runtime import backend
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.shortcut import Shortcut


class Inputs(NamedTuple):
    """The tensors of `linear`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None


class Options(NamedTuple):
    """The other arguments of `linear`."""

    relu: bool


class LinearOp(Shortcut[Inputs, Options]):
    """The op behind `linear`."""

    name = "cpu_linear"
    inputs_type = Inputs
    options_type = Options

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [linear_reference(*inputs, options.relu)]

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        x, weight, bias = inputs
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            return "the weight is no matrix, or does not fit x"
        if bias is not None and bias.shape != weight.shape[:1]:
            return "the bias is broadcast"
        return None if weight.is_contiguous() else "the weight would have to be copied"

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer((*inputs.x.shape[:-1], len(inputs.weight)), torch.float32)]

    def saves_outputs(self, options: Options) -> bool:
        return options.relu

    def in_kernel_layout(self, inputs: Inputs) -> Inputs:
        return Inputs._make(x if x is None else x.contiguous() for x in inputs)


OP = LinearOp()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`functional.linear`, and then a ReLU if asked for.

    Args:
        x: [..., inputs].
        weight: [outputs, inputs].
        bias: [outputs].
    """
    if not backend.prefers_own_matmul(x):
        return linear_reference(x, weight, bias, relu)
    (out,) = OP((x, weight, bias), (relu,))
    return out
