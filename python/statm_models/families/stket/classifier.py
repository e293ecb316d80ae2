"""The object classifier of SGCls and SGDet."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear, expect_shape, then_relu
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.layers import batch_norm_by_video
from statm_models.families.stket.rows import joined


class ObjectClassifier(nn.Module):
    def __init__(self, config: STKETConfig) -> None:
        super().__init__()
        placed, hidden = config.classifier_dims
        self.embedding = nn.Parameter(torch.randn(config.object_classes - 1, config.embedding_dim))
        self.box_norm, self.box = nn.BatchNorm1d(4, momentum=0.001), Linear(4, placed)
        self.dropout = nn.Dropout(config.dropout)
        self.hidden, self.norm = (
            Linear(config.feature_dim + config.embedding_dim + placed, hidden),
            nn.BatchNorm1d(hidden),
        )
        self.out = Linear(hidden, config.object_classes)

    def forward(self, videos: Sequence[Detections]) -> Tensor:
        """Logits for all the videos' boxes, [boxes, classes]."""
        for video in videos:
            if video.detector_probs is None:
                raise ValueError("the object classifier of sgcls and sgdet needs detector_probs")
            expect_shape("detector_probs", video.detector_probs, "KC", (None, len(self.embedding)))
        features, boxes, probs = (
            joined(videos, name, self.embedding) for name in ("features", "boxes", "detector_probs")
        )
        sides, counts = boxes[:, 2:] - boxes[:, :2] + 1, [len(video.boxes) for video in videos]
        geometry = batch_norm_by_video(self.box_norm, torch.cat([boxes[:, :2] + sides / 2, sides], 1), counts)
        placed = then_relu(self.box, geometry)
        hidden = self.hidden(torch.cat([features, probs @ self.embedding, self.dropout(placed)], dim=1))
        return self.out(batch_norm_by_video(self.norm, hidden, counts).relu())
