"""The object classifier of SGCls and SGDet."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear, expect_shape, then_relu
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.layers import batch_norm_by_video
from statm_models.families.stket.rows import concatenated


class ObjectClassifier(nn.Module):
    """Classifies each box again, from its features, its place and the detector's own probabilities."""

    def __init__(self, config: STKETConfig) -> None:
        super().__init__()
        box_dim, hidden_dim = config.classifier_dims
        self.embedding = nn.Parameter(torch.randn(config.object_classes - 1, config.embedding_dim))
        self.box_norm = nn.BatchNorm1d(4, momentum=0.001)
        self.box = Linear(4, box_dim)
        self.dropout = nn.Dropout(config.dropout)
        self.hidden = Linear(config.feature_dim + config.embedding_dim + box_dim, hidden_dim)
        self.norm = nn.BatchNorm1d(hidden_dim)
        self.out = Linear(hidden_dim, config.object_classes)

    def forward(self, videos: Sequence[Detections]) -> Tensor:
        """Logits for all the videos' boxes, [boxes, classes]."""
        for video in videos:
            if video.detector_probs is None:
                raise ValueError("the object classifier of sgcls and sgdet needs detector_probs")
            expect_shape("detector_probs", video.detector_probs, "KC", (None, len(self.embedding)))
        features = concatenated(videos, "features", self.embedding)
        boxes = concatenated(videos, "boxes", self.embedding)
        probs = concatenated(videos, "detector_probs", self.embedding)
        counts = [len(video.boxes) for video in videos]

        sides = boxes[:, 2:] - boxes[:, :2] + 1
        centres = boxes[:, :2] + sides / 2
        geometry = batch_norm_by_video(self.box_norm, torch.cat([centres, sides], dim=1), counts)
        box_embedding = then_relu(self.box, geometry)
        hidden = self.hidden(torch.cat([features, probs @ self.embedding, self.dropout(box_embedding)], dim=1))
        return self.out(batch_norm_by_video(self.norm, hidden, counts).relu())
