"""`Conv`, a convolution with the padding and the initial weights of Flax's."""

import torch
from torch import Tensor, nn

from statm_kernels.layers.initializers import lecun_normal_
from statm_kernels.ops.convolution.op import conv


class Conv(nn.Module):
    """A square convolution with "SAME" padding, from `inputs` channels to `outputs` channels."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.stride = stride
        weight = torch.empty(outputs, inputs, kernel, kernel)
        self.weight = nn.Parameter(lecun_normal_(weight, fan_in=inputs * kernel**2))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        """From [B, inputs, height, width] to [B, outputs, height / stride, width / stride], rounded up."""
        return self.convolve(x, self.weight, self.bias)

    def forward_relu(self, x: Tensor) -> Tensor:
        """`forward` and a ReLU in one kernel; see `then_relu`."""
        return self.convolve(x, self.weight, self.bias, relu=True)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        """Convolve `x` with this layer's stride and padding, but with the weights that are passed."""
        return conv(x, weight, bias, self.stride, relu)

    def extra_repr(self) -> str:
        outputs, inputs, kernel, _ = self.weight.shape
        return f"{inputs}, {outputs}, kernel={kernel}, stride={self.stride}"
