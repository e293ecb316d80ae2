"""The convolutions in plain PyTorch. This defines what the kernels compute."""

from torch import Tensor
from torch.nn import functional


def conv_reference(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, relu: bool) -> Tensor:
    """The arguments are those of `conv`."""
    kernel_size = weight.shape[2]
    padded_rows, padded_columns = (max(kernel_size - (side % stride or stride), 0) for side in x.shape[2:])
    if padded_rows % 2 or padded_columns % 2:
        x = functional.pad(x, (0, padded_columns % 2, 0, padded_rows % 2))
    out = functional.conv2d(x, weight, bias, stride, (padded_rows // 2, padded_columns // 2))
    return out.relu_() if relu else out


def doubling_conv_reference(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, late: bool) -> Tensor:
    """The arguments are those of `doubling_conv`."""
    # With a sixth, empty tap, torch's symmetric padding fits, and no row has to be cut off.
    flipped = functional.pad(weight.flip(2, 3).transpose(0, 1), (1, 0, 1, 0) if late else (0, 0, 0, 0))
    out = functional.conv_transpose2d(x, flipped, bias, stride=2, padding=2, output_padding=0 if late else 1)
    return out.relu_() if relu else out


def subpixel_conv_reference(x: Tensor, weight: Tensor, bias: Tensor | None, scale: int, relu: bool) -> Tensor:
    """A convolution of stride 1 that writes a block of `scale` x `scale` pixels for each pixel of `x`.

    `weight` is [scale * scale * outputs, inputs, k, k]: a kernel for each pixel of the block, row by row.
    """
    out = conv_reference(x, weight, bias, stride=1, relu=relu)
    if scale == 1:
        return out
    by_channel = out.unflatten(1, (scale * scale, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(by_channel, scale)


def bias_relu_reference(x: Tensor, bias: Tensor) -> Tensor:
    """The arguments are those of `bias_relu`."""
    return (x + bias).relu_()
