"""`DoublingConv`, the transposed convolution with which the broadcast decoder grows its grid."""

from torch import Tensor

from statm_kernels.layers.conv import Conv
from statm_kernels.ops.convolution.op import doubling_conv


class DoublingConv(Conv):
    """A transposed 5x5 convolution of stride 2, which doubles an image's height and width.

    Args:
        late: centre input pixel i on output pixel 2i + 1, as Flax does, and not on 2i, as torch's usual padding does.
    """

    def __init__(self, inputs: int, outputs: int, late: bool) -> None:
        super().__init__(inputs, outputs, kernel=5, stride=2)
        self.late = late

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
        return doubling_conv(x, weight, bias, relu, self.late)
