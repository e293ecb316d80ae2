"""SAVi's ResNet: group norms, and a stem with no stride, ReLU or pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from statm_kernels.toolkit import Conv, group_norm

_WIDTH, _GROUPS = 64, 32


class NormedConv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride, bias=False)
        self.norm = nn.GroupNorm(_GROUPS, outputs, eps=1e-6)

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        return group_norm(self.norm, self.conv(x), residual, relu)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = NormedConv(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = NormedConv(outputs, outputs, 3, 1)
        self.skip = None if inputs == outputs else NormedConv(inputs, outputs, 1, 2)
        nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x, relu=True), x if self.skip is None else self.skip(x), relu=True)


class ResNet(nn.Module):
    """Each stage after the first halves the sides and doubles the channels."""

    def __init__(self, stages: Sequence[int]) -> None:
        super().__init__()
        self.stem = NormedConv(3, _WIDTH, 3, 1)
        self.stages: Any = nn.Sequential()
        self.channels, self.stride = _WIDTH, 1
        for stage, blocks in enumerate(stages):
            inputs, self.channels, self.stride = self.channels, _WIDTH << stage, 1 << stage
            widths = [inputs] + [self.channels] * (blocks - 1)
            self.stages.append(nn.Sequential(*(Block(width, self.channels) for width in widths)))

    def forward(self, frames: Tensor) -> Tensor:
        return self.stages(self.stem(frames))
