"""The representation of a pair: both boxes' features, their union's, their layout and their classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.toolkit import Linear, then_relu
from statm_models.families.stket.config import PERSON, UNION_SIDE, STKETConfig
from statm_models.families.stket.groups import on_device
from statm_models.families.stket.layers import batch_norm_by_video
from statm_models.families.stket.rows import Rows

_MASK_SIDE = 27


def box_masks(boxes: Tensor) -> Tensor:
    """[rows, 2, 4] to [rows, 2, 27, 27]: the share of each cell of the union box that each box covers, less a half."""
    corners = boxes.unflatten(2, (2, 2))
    low, high = corners[:, :, :1].amin(dim=1, keepdim=True), corners[:, :, 1:].amax(dim=1, keepdim=True)
    starts, ends = ((corners - low) * _MASK_SIDE / (high - low).clamp(min=1e-6))[..., None].unbind(2)
    cells = torch.arange(_MASK_SIDE, device=boxes.device)
    columns, rows = ((cells + 1 - starts).clamp(0, 1) * (ends - cells).clamp(0, 1)).unbind(2)
    return rows[..., None] * columns[:, :, None] - 0.5


class PairEncoder(nn.Module):
    def __init__(self, config: STKETConfig) -> None:
        super().__init__()
        narrow, wide = config.mask_channels
        self.person, self.object = (Linear(config.feature_dim, config.part_dim) for _ in range(2))
        self.union = nn.Conv2d(config.union_channels, wide, 1)
        self.mask_convs = nn.ModuleList([nn.Conv2d(2, narrow, 7, 2, 3), nn.Conv2d(narrow, wide, 3, padding=1)])
        self.mask_norms = nn.ModuleList(nn.BatchNorm2d(channels, momentum=0.01) for channels in (narrow, wide))
        self.visual = Linear(wide * UNION_SIDE**2, config.part_dim)
        self.person_embedding, self.object_embedding = (
            nn.Embedding(config.object_classes, config.embedding_dim) for _ in range(2)
        )

    def forward(self, features: Tensor, union_features: Tensor, rows: Rows) -> Tensor:
        device = features.device
        masks = box_masks(on_device(rows.boxes, device)).to(features.dtype, memory_format=torch.channels_last)
        layout = self._normed(1, functional.max_pool2d(self._normed(0, masks, rows), 3, 2, 1), rows)
        pairs = on_device(rows.pairs, device)
        parts = [
            self.person(features.index_select(0, pairs[:, 0])),
            self.object(features.index_select(0, pairs[:, 1])),
            self.visual((self.union(union_features) + layout).flatten(1)),
            self.person_embedding(pairs.new_full([1], PERSON)).expand(len(pairs), -1),
            self.object_embedding(on_device(rows.label, device)),
        ]
        return torch.cat(parts, dim=1)

    def _normed(self, layer: int, x: Tensor, rows: Rows) -> Tensor:
        return batch_norm_by_video(self.mask_norms[layer], then_relu(self.mask_convs[layer], x), rows.counts)
