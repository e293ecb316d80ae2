"""`rectified_readout`: the function and its registered op."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.convolution.bias_relu import bias_relu
from statm_kernels.ops.readout.reference import readout_reference
from statm_kernels.ops.readout.small_call import small_call
from statm_kernels.runtime import compat
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.fused_op import FusedOp
from statm_kernels.runtime.layout_cache import Tensors

MAX_WIDTH = 128  # channels
MAX_OUTPUTS = 16
# With more, a GPU's matmul beats the kernels' multiply-adds, even though it needs the activations stored.
_MAX_GPU_OUTPUTS = 8
# Positions whose weight gradients are summed together, before those sums are.
SPAN = 1024


class Inputs(NamedTuple):
    """The tensors of `rectified_readout`."""

    x: Tensor
    shift: Tensor
    weight: Tensor
    bias: Tensor

    @property
    def spans(self) -> int:
        """How many spans cover an image's positions."""
        return max(math.ceil(self.x.shape[1] / SPAN), 1)

    @property
    def partial_sums(self) -> Buffer:
        """For each span, the gradient of each row of the weight, and then the shift's."""
        return Buffer((len(self.x) * self.spans, len(self.weight) + 1, self.x.shape[2]), torch.float32)


class Options(NamedTuple):
    """`rectified_readout` has none."""


class ReadoutOp(FusedOp[Inputs, Options]):
    """The op behind `rectified_readout`."""

    name = "rectified_readout"
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)

    def check(self, inputs: Inputs, options: Options) -> None:
        expect_shape("x", inputs.x, "BPC", [None] * 3)
        expect_shape("shift", inputs.shift, "C", inputs.x.shape[2:])
        expect_shape("weight", inputs.weight, "OC", (None, inputs.x.shape[2]))
        expect_shape("bias", inputs.bias, "O", inputs.weight.shape[:1])

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [readout_reference(*inputs)]

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        outputs, channels = inputs.weight.shape
        if 0 < channels <= MAX_WIDTH and 0 < outputs <= MAX_OUTPUTS:
            return None
        return f"the decoder's readout kernels take up to {MAX_WIDTH} channels and {MAX_OUTPUTS} outputs"

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        batch, positions, _ = inputs.x.shape
        return [Buffer((batch, inputs.weight.shape[0], positions), inputs.x.dtype)]


OP = ReadoutOp()


def rectified_readout(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`relu(x + shift)` through a linear layer, as [B, outputs, P]. The kernels never store the activations.

    Args:
        x: [B, P, C], the output of a convolution without its bias.
        shift: [C], that convolution's bias.
        weight, bias: [outputs, C] and [outputs].
    """
    if x.is_cuda and weight.shape[0] > _MAX_GPU_OUTPUTS:
        return functional.linear(bias_relu(x, shift), weight, bias).mT
    (out,) = OP((x, shift, weight, bias), ())
    return out


def finish_grads(partial_sums: Tensor, grad_output: Tensor, grad_inputs: Tensors) -> None:
    """Write all gradients but that of `x`, from the `Inputs.partial_sums` that a backward kernel has filled."""
    grads = Inputs._make(grad_inputs)
    sums = partial_sums.sum(0)
    grad_bias = grad_output.sum((0, 2), dtype=torch.float32)
    compat.foreach_copy_([grads.weight, grads.shift, grads.bias], [sums[:-1], sums[-1], grad_bias])
