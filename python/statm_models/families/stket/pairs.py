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
    corners = boxes.unflatten(2, (2, 2))  # [rows, box, corner, axis]
    low = corners[:, :, :1].amin(dim=1, keepdim=True)
    high = corners[:, :, 1:].amax(dim=1, keepdim=True)
    in_cells = (corners - low) * _MASK_SIDE / (high - low).clamp(min=1e-6)
    starts, ends = in_cells[..., None].unbind(2)
    cells = torch.arange(_MASK_SIDE, device=boxes.device)
    columns, rows = ((cells + 1 - starts).clamp(0, 1) * (ends - cells).clamp(0, 1)).unbind(2)
    return rows[..., None] * columns[:, :, None] - 0.5


class PairEncoder(nn.Module):
    """Turns each pair into one row of `config.dim` channels."""

    def __init__(self, config: STKETConfig) -> None:
        super().__init__()
        hidden, channels = config.mask_channels
        self.person = Linear(config.feature_dim, config.part_dim)
        self.object = Linear(config.feature_dim, config.part_dim)
        self.union = nn.Conv2d(config.union_channels, channels, 1)
        self.mask_convs = nn.ModuleList(
            [nn.Conv2d(2, hidden, 7, stride=2, padding=3), nn.Conv2d(hidden, channels, 3, padding=1)]
        )
        self.mask_norms = nn.ModuleList(nn.BatchNorm2d(width, momentum=0.01) for width in (hidden, channels))
        self.visual = Linear(channels * UNION_SIDE**2, config.part_dim)
        self.person_embedding = nn.Embedding(config.object_classes, config.embedding_dim)
        self.object_embedding = nn.Embedding(config.object_classes, config.embedding_dim)

    def forward(self, features: Tensor, union_features: Tensor, rows: Rows) -> Tensor:
        """From `features` [boxes, feature_dim] and `union_features` [rows, union_channels, 7, 7] to [rows, dim]."""
        device = features.device
        masks = box_masks(on_device(rows.boxes, device)).to(features.dtype, memory_format=torch.channels_last)
        layout = self._mask_layer(0, masks, rows)
        layout = functional.max_pool2d(layout, 3, stride=2, padding=1)
        layout = self._mask_layer(1, layout, rows)
        persons, objects = on_device(rows.pairs, device).unbind(1)
        parts = [
            self.person(features.index_select(0, persons)),
            self.object(features.index_select(0, objects)),
            self.visual((self.union(union_features) + layout).flatten(1)),
            self.person_embedding(persons.new_full([1], PERSON)).expand(len(persons), -1),
            self.object_embedding(on_device(rows.label, device)),
        ]
        return torch.cat(parts, dim=1)

    def _mask_layer(self, number: int, x: Tensor, rows: Rows) -> Tensor:
        x = then_relu(self.mask_convs[number], x)
        return batch_norm_by_video(self.mask_norms[number], x, rows.counts)
