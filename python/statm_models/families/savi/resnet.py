"""SAVi's ResNet: group norms, and a stem with no stride, ReLU or pooling."""

from collections.abc import Sequence

from torch import Tensor, nn

from statm_kernels.toolkit import Conv, group_norm

_STEM_CHANNELS = 64
_GROUPS = 32


class NormedConv(nn.Module):
    """A convolution and a group norm on [F, inputs, H, W], then optionally a residual and a ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride, bias=False)
        self.norm = nn.GroupNorm(_GROUPS, outputs, eps=1e-6)

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        return group_norm(self.norm, self.conv(x), residual, relu)


class Block(nn.Module):
    """A basic residual block. One that changes the number of channels also halves each side."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        downsamples = inputs != outputs
        self.first = NormedConv(inputs, outputs, kernel=3, stride=2 if downsamples else 1)
        self.second = NormedConv(outputs, outputs, kernel=3, stride=1)
        self.skip = NormedConv(inputs, outputs, kernel=1, stride=2) if downsamples else None
        nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x, relu=True)
        residual = x if self.skip is None else self.skip(x)
        return self.second(hidden, residual, relu=True)


class ResNet(nn.Module):
    """From frames [F, 3, H, W] to maps [F, channels, H / stride, W / stride].

    Args:
        stages: the blocks of each. Each stage after the first halves the sides and doubles the channels.
    """

    def __init__(self, stages: Sequence[int]) -> None:
        super().__init__()
        self.stem = NormedConv(3, _STEM_CHANNELS, kernel=3, stride=1)
        self.stages = nn.Sequential()
        self.channels = _STEM_CHANNELS
        self.stride = 1
        for stage, blocks in enumerate(stages):
            inputs = self.channels
            self.stride = 2**stage
            self.channels = _STEM_CHANNELS * self.stride
            widths = [inputs] + [self.channels] * (blocks - 1)
            self.stages.append(nn.Sequential(*(Block(width, self.channels) for width in widths)))

    def forward(self, frames: Tensor) -> Tensor:
        return self.stages(self.stem(frames))
