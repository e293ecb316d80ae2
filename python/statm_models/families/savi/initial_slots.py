"""The slots that a clip starts from.

Each module takes the video, boxes and masks, and gives slots [B, N, D] and which stand for no object, bool [B, N].
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import PositionEmbedding, expect_shape, lecun_linear_
from statm_models.families.savi.config import SAViConfig
from statm_models.families.savi.encoder import CNN, normed_mlp
from statm_models.tracking.tracker import InitialSlots
from statm_models.tracking.unconditioned import GaussianSlots, LearnedSlots


def initial_slots(config: SAViConfig) -> nn.Module:
    """The module that `config.first_slots` names."""
    if config.first_slots == "masks":
        return MaskSlots(config)
    if config.first_slots in ("boxes", "centres"):
        return BoxSlots(config)
    if config.first_slots == "learned":
        return LearnedSlots(config.slots, config.dim)
    return GaussianSlots(config.slots, config.dim, learns=config.first_slots == "gaussian")


def absent_slots(objects: Tensor) -> Tensor:
    """From boxes or masks [B, N - 1, ...] to bool [B, N]: the background's slot, and those of all-zero objects."""
    is_empty = (objects.flatten(2) == 0).all(dim=2)
    return functional.pad(is_empty, (1, 0), value=True)


class BoxSlots(nn.Module):
    """One slot per box of the first frame, after one for the background, whose box is all zeros."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.standardize = config.standardize
        self.centres = config.first_slots == "centres"
        coordinates = 2 if self.centres else 4
        up = lecun_linear_(nn.Linear(coordinates, config.box_mlp_dim))
        down = lecun_linear_(nn.Linear(config.box_mlp_dim, config.dim))
        self.mlp = nn.Sequential(up, nn.ReLU(), down)

    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> InitialSlots:
        if boxes is None or masks is not None:
            raise ValueError("this model starts a clip from boxes [B, N - 1, 4] alone, or continues one from state")
        expect_shape("boxes", boxes, "BKC", (len(video), None, 4))
        like = next(self.parameters())
        boxes = functional.pad(boxes.to(like.dtype), (0, 0, 1, 0))  # the background's comes first
        # Before they move, so that boxes on the host cost a GPU no sync.
        valid = (boxes >= 0).all() & (boxes <= 1).all() & (boxes[..., :2] <= boxes[..., 2:]).all()
        if not torch.compiler.is_compiling() and not valid:
            raise ValueError("boxes must be (top, left, bottom, right) as fractions of the frame, in [0, 1]")
        boxes = boxes.to(like.device, non_blocking=boxes.is_cpu)
        conditioning = (boxes[..., :2] + boxes[..., 2:]) / 2 if self.centres else boxes
        if self.standardize:
            conditioning = 4 * conditioning - 2
        return InitialSlots(self.mlp(conditioning), absent_slots(boxes[:, 1:]))


class MaskSlots(nn.Module):
    """One slot per mask of the first frame, after one for the background, whose mask is empty."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self.cnn = CNN(1, [(32, 5, stride) for stride in (2, 2, 2, 1)])
        self.position = PositionEmbedding(math.ceil(config.size / self.cnn.stride), self.cnn.channels)
        self.per_position = normed_mlp(self.cnn.channels, config.encoder_mlp_dim, self.cnn.channels)
        self.mlp = normed_mlp(self.cnn.channels, config.box_mlp_dim, config.dim)

    def forward(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> InitialSlots:
        if masks is None or boxes is not None:
            raise ValueError(
                "this model starts a clip from masks= [B, N - 1, size, size] alone, or continues from state"
            )
        expect_shape("masks", masks, "BKHW", (len(video), None, *video.shape[3:]))
        if masks.dtype != torch.bool:
            raise TypeError(f"masks must be torch.bool, got {masks.dtype}")
        like = next(self.parameters())
        masks = masks.to(like.device)
        absent = absent_slots(masks)
        masks = functional.pad(masks.to(like.dtype), (0, 0, 0, 0, 1, 0))  # the background's comes first
        maps = self.cnn(masks.flatten(0, 1)[:, None]).permute(0, 2, 3, 1)
        pooled = self.per_position(self.position(maps)).mean(dim=(1, 2))
        slots = self.mlp(pooled).unflatten(0, masks.shape[:2])
        return InitialSlots(slots, absent)
