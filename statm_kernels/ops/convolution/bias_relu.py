"""`bias_relu`: a convolution's bias and ReLU, in one pass over its output on a GPU.

After cuDNN, torch adds the bias and rectifies in two passes. Its backward pass reads the output again for the ReLU, and
the gradient again for the bias. This op keeps one bit of each value, and moves half as many bytes.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from statm_kernels.ops.convolution.reference import bias_relu_reference
from statm_kernels.ops.convolution.small_call import small_call
from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.first_use import KernelRefusedError
from statm_kernels.runtime.fused_op import KERNEL_DTYPES, FusedOp
from statm_kernels.runtime.op import Plan, beyond_kernels

WORD_BITS = 32


class Inputs(NamedTuple):
    """The tensors of `bias_relu`."""

    x: Tensor
    bias: Tensor

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """That of `x` as [rows, the size of the bias]."""
        return math.prod(self.x.shape[: -self.bias.ndim]), self.bias.numel()


class Options(NamedTuple):
    """`bias_relu` has none."""


class _Context(Protocol):
    """Autograd's `ctx`, with what `_BiasRelu` puts on it."""

    plan: Plan
    bias_shape: torch.Size
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _BiasRelu(torch.autograd.Function):
    """Unlike the node of other ops, it does not keep `x` alive, which is as large as the output."""

    @staticmethod
    def forward(ctx: _Context, plan: Plan, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = plan.forward((x, bias))
        ctx.plan = plan
        ctx.bias_shape = bias.shape
        ctx.save_for_backward(*saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: _Context, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (words,) = ctx.saved_tensors
        if not beyond_kernels([grad_output]):
            try:
                return None, *ctx.plan.backward((None, None), [words.contiguous()], [grad_output])
            except KernelRefusedError as refusal:
                backend.fall_back(str(refusal))
        bits = words[:, :, None] >> torch.arange(WORD_BITS, dtype=words.dtype, device=words.device) & 1
        passes = bits.flatten(1)[:, : ctx.bias_shape.numel()].reshape(grad_output.shape) == 1
        grad_x = torch.where(passes, grad_output, 0)
        return None, grad_x, grad_x.sum_to_size(ctx.bias_shape)


class BiasReluOp(FusedOp[Inputs, Options]):
    """The op behind `bias_relu`."""

    name = "bias_relu"
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    kernels = ("triton",)

    def __init__(self) -> None:
        super().__init__()
        self._apply = compat.bare_apply(_BiasRelu)

    def check(self, inputs: Inputs, options: Options) -> None:
        x, bias = inputs
        if bias.ndim == 0 or x.shape[-bias.ndim :] != bias.shape:
            raise ValueError(f"bias must have the last axes of x, {list(x.shape)}, got {list(bias.shape)}")

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [bias_relu_reference(*inputs)]

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer(inputs.x.shape, inputs.x.dtype)]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """A bit for each value, set where the ReLU passes its gradient."""
        rows, columns = inputs.matrix_shape
        return [Buffer(torch.Size((rows, (columns + WORD_BITS - 1) // WORD_BITS)), torch.int32)]

    def in_kernel_layout(self, inputs: Inputs) -> Inputs:
        return Inputs(inputs.x.contiguous(), inputs.bias.contiguous())


OP = BiasReluOp()


def fuses_bias_relu(x: Tensor) -> bool:
    """Whether `bias_relu` is one kernel for a tensor like `x`. A compiler fuses torch's own ops by itself."""
    if not x.is_cuda or torch.compiler.is_compiling():
        return False
    return x.dtype in KERNEL_DTYPES and backend.shortcuts_allowed() and not compat.is_transformed()


def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    """`relu(x + bias)`, where `bias` has the last axes of `x`."""
    if not fuses_bias_relu(x):
        return bias_relu_reference(x, bias)
    (out,) = OP((x, bias), ())
    return out
