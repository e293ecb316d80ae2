"""First slots for models that are not conditioned on boxes or masks."""

import torch
from torch import Tensor, nn

from statm_models.tracking.tracker import InitialSlots


class _UnconditionedSlots(nn.Module):
    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> InitialSlots:
        if boxes is not None or masks is not None:
            raise ValueError("this model finds objects by itself, and takes no boxes or masks")
        slots = self.draw(video)
        return InitialSlots(slots, absent=slots.new_zeros(slots.shape[:2], dtype=torch.bool))

    def draw(self, video: Tensor) -> Tensor:
        """Slots [B, N, D] for the clips of `video`, whose pixels play no part."""
        raise NotImplementedError


class LearnedSlots(_UnconditionedSlots):
    """The same learned slots for every clip."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(count, dim))

    def draw(self, video: Tensor) -> Tensor:
        return self.slots.expand(len(video), -1, -1)


class GaussianSlots(_UnconditionedSlots):
    """Fresh noise for every clip, in evaluation too. It is unit noise, unless it `learns` a mean and a deviation."""

    def __init__(self, count: int, dim: int, learns: bool = True) -> None:
        super().__init__()
        self.shape = (count, dim)
        self.learns = learns
        if learns:
            self.mean = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, dim)))
            self.log_deviation = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, dim)))

    def draw(self, video: Tensor) -> Tensor:
        noise = torch.randn(len(video), *self.shape, dtype=video.dtype, device=video.device)
        return self.mean + self.log_deviation.exp() * noise if self.learns else noise
