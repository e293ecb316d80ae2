"""First slots for models that are shown no objects."""

import torch
from torch import Tensor, nn


class _Unhinted(nn.Module):
    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if boxes is not None or masks is not None:
            raise ValueError("this model finds objects by itself, and takes no boxes or masks")
        slots = self.draw(video)
        return slots, slots.new_zeros(slots.shape[:2], dtype=torch.bool)

    def draw(self, video: Tensor) -> Tensor:
        raise NotImplementedError


class LearnedSlots(_Unhinted):
    """The same learned slots for every clip."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(count, dim))

    def draw(self, video: Tensor) -> Tensor:
        return self.slots.expand(len(video), -1, -1)


class GaussianSlots(_Unhinted):
    """Fresh noise for every clip, in evaluation too."""

    def __init__(self, count: int, dim: int, learns: bool = True) -> None:
        super().__init__()
        self.shape, self.learns = (count, dim), learns
        if self.learns:
            self.mean, self.log_deviation = (
                nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, dim))) for _ in range(2)
            )

    def draw(self, video: Tensor) -> Tensor:
        noise = torch.randn(len(video), *self.shape, dtype=video.dtype, device=video.device)
        return self.mean + self.log_deviation.exp() * noise if self.learns else noise
