"""The slots that a clip starts from.

Each module takes the video, boxes and masks, and gives slots [B, N, D] and which stand for no object, bool [B, N].
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import PositionEmbedding, expect_shape, lecun_linear
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.encoder import CNN, normed_mlp
from statm_models.tracking.unhinted import GaussianSlots, LearnedSlots


def initial_slots(config: SAViConfig) -> nn.Module:
    if config.hinted:
        return (MaskSlots if config.first_slots == "masks" else BoxSlots)(config)
    if config.first_slots == "learned":
        return LearnedSlots(config.slots, config.dim)
    return GaussianSlots(config.slots, config.dim, learns=config.first_slots == "gaussian")


class BoxSlots(nn.Module):
    """One slot per box of the first frame, after one for the background, whose box is all zeros."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.standardize, self.centres = config.standardize, config.first_slots == "centres"
        hidden = config.box_mlp_dim
        self.mlp = nn.Sequential(
            lecun_linear(2 if self.centres else 4, hidden), nn.ReLU(), lecun_linear(hidden, config.dim)
        )

    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if boxes is None or masks is not None:
            raise ValueError("this model starts a clip from boxes [B, N - 1, 4] alone, or continues one from state")
        expect_shape("boxes", boxes, "BKC", (len(video), None, 4))
        boxes = functional.pad(boxes.to(next(self.parameters())), (0, 0, 1, 0))
        valid = (boxes >= 0).all() & (boxes <= 1).all() & (boxes[..., :2] <= boxes[..., 2:]).all()
        if not torch.compiler.is_compiling() and not valid:
            raise ValueError("boxes must be (top, left, bottom, right) as fractions of the frame, in [0, 1]")
        hints = (boxes[..., :2] + boxes[..., 2:]) / 2 if self.centres else boxes
        return self.mlp(4 * hints - 2 if self.standardize else hints), (boxes == 0).all(dim=2)


class MaskSlots(nn.Module):
    """One slot per mask of the first frame, after one for the background, whose mask is empty."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.cnn = CNN(1, [(32, 5, stride) for stride in (2, 2, 2, 1)])
        self.position = PositionEmbedding(-(-config.size // self.cnn.stride), self.cnn.channels)
        self.per_position = normed_mlp(self.cnn.channels, config.encoder_mlp_dim, self.cnn.channels)
        self.mlp = normed_mlp(self.cnn.channels, config.box_mlp_dim, config.dim)

    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if masks is None or boxes is not None:
            raise ValueError(
                "this model starts a clip from masks= [B, N - 1, size, size] alone, or continues from state"
            )
        expect_shape("masks", masks, "BKHW", (len(video), None, *video.shape[3:]))
        if masks.dtype != torch.bool:
            raise TypeError(f"masks must be torch.bool, got {masks.dtype}")
        masks = functional.pad(masks.to(next(self.parameters())), (0, 0, 0, 0, 1, 0))
        maps = self.position(self.cnn(masks.flatten(0, 1)[:, None]).permute(0, 2, 3, 1))
        slots = self.mlp(self.per_position(maps).mean(dim=(1, 2)))
        return slots.unflatten(0, masks.shape[:2]), ~masks.flatten(2).any(dim=2)
