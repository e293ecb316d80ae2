"""`rectified_readout`: the function, its reference and its registered op."""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.fused_op import FusedOp
from statm_kernels.runtime.layout_cache import Tensors

MAX_WIDTH, MAX_OUTPUTS = 128, 16
# Positions whose weight gradients are summed together, before those sums are.
SPAN = 1024


class Inputs(NamedTuple):
    x: Tensor
    shift: Tensor
    weight: Tensor
    bias: Tensor

    @property
    def spans(self) -> int:
        return max(-(-self.x.shape[1] // SPAN), 1)

    @property
    def partial_sums(self) -> Buffer:
        """For each span, the gradient of each row of the weight, and then the shift's."""
        return Buffer((len(self.x) * self.spans, len(self.weight) + 1, self.x.shape[2]), torch.float32)


class Options(NamedTuple):
    pass


class ReadoutOp(FusedOp):
    name = "rectified_readout"
    inputs_type, options_type = Inputs, Options

    def check(self, inputs: Inputs, options: Options) -> None:
        expect_shape("x", inputs.x, "BPC", [None] * 3)
        expect_shape("shift", inputs.shift, "C", inputs.x.shape[2:])
        expect_shape("weight", inputs.weight, "OC", (None, inputs.x.shape[2]))
        expect_shape("bias", inputs.bias, "O", inputs.weight.shape[:1])

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [inputs.weight @ (inputs.x + inputs.shift).relu().mT + inputs.bias[:, None]]

    def obstacle(self, inputs: Inputs, options: Options) -> str | None:
        outputs, width = inputs.weight.shape
        if 0 < width <= MAX_WIDTH and 0 < outputs <= MAX_OUTPUTS:
            return None
        return f"the decoder's readout kernels take up to {MAX_WIDTH} channels and {MAX_OUTPUTS} outputs"

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer((inputs.x.shape[0], inputs.weight.shape[0], inputs.x.shape[1]), inputs.x.dtype)]


OP = ReadoutOp()


def rectified_readout(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """relu(x + shift) through a linear layer, from [B, P, C] to [B, outputs, P]. The activations are never stored."""
    return OP((x, shift, weight, bias), ())[0]


def finish_grads(partial_sums: Tensor, d_out: Tensor, input_grads: Tensors) -> None:
    d, sums = Inputs._make(input_grads), partial_sums.sum(0)
    torch._foreach_copy_([d.weight, d.shift, d.bias], [sums[:-1], sums[-1], d_out.sum((0, 2), dtype=torch.float32)])
