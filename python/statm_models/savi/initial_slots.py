"""The slots that a clip starts from."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.initializers import dense
from statm_kernels.ops.checks import expect_shape


class BoxSlots(nn.Module):
    """One slot per box of the first frame, after one for the background, whose box is all zeros."""

    def __init__(self, dim: int, mlp_dim: int, standardize: bool) -> None:
        super().__init__()
        self.standardize = standardize
        self.mlp = nn.Sequential(dense(4, mlp_dim), nn.ReLU(), dense(mlp_dim, dim))

    def forward(self, video: Tensor, boxes: Tensor | None) -> tuple[Tensor, Tensor]:
        """Slots [B, N, D], and which of them stand for no object, bool [B, N]."""
        if boxes is None:
            raise ValueError("a clip starts from boxes [B, N - 1, 4], or continues from state; neither was given")
        expect_shape("boxes", boxes, "BKC", (len(video), None, 4))
        boxes = functional.pad(boxes.to(next(self.parameters())), (0, 0, 1, 0))
        valid = (boxes >= 0).all() & (boxes <= 1).all() & (boxes[..., :2] <= boxes[..., 2:]).all()
        if not torch.compiler.is_compiling() and not valid:
            raise ValueError("boxes must be (top, left, bottom, right) as fractions of the frame, in [0, 1]")
        return self.mlp(4 * boxes - 2 if self.standardize else boxes), (boxes == 0).all(dim=2)


class LearnedSlots(nn.Module):
    """The same learned slots for every clip."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(count, dim))

    def forward(self, video: Tensor, boxes: Tensor | None) -> tuple[Tensor, Tensor]:
        if boxes is not None:
            raise ValueError("this model has learned_slots, and takes no boxes")
        slots = self.slots.expand(len(video), -1, -1)
        return slots, slots.new_zeros(slots.shape[:2], dtype=torch.bool)
