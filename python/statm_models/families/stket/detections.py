"""What STKET takes: one video's boxes and pairs, with the detector's features. It holds no predicates."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import UNION_SIDE

_INTEGERS = ("box_frame", "labels", "pairs")


@dataclass
class Detections:
    """Tensors or arrays, on any device. With K boxes and R pairs:

    Attributes:
        features: [K, 2048].
        union_features: [R, 1024, 7, 7], of the box around both.
        boxes: [K, 4], (x1, y1, x2, y2) in pixels.
        box_frame: [K], numbered from 0. A number may have no boxes.
        labels: [K]; 1 is the person.
        pairs: [R, 2], the person's box and the object's, ordered by frame.
        object_scores: [K], the confidence in each label; 1 by default.
        detector_probs: [K, 36], the detector's softmax without the background. Only the object classifier reads it.
    """

    features: Tensor
    union_features: Tensor
    boxes: Tensor
    box_frame: Tensor
    labels: Tensor
    pairs: Tensor
    object_scores: Tensor | None = None
    detector_probs: Tensor | None = None

    def __post_init__(self) -> None:
        for name, x in self.tensors().items():
            x = x if isinstance(x, Tensor) else torch.tensor(x)
            if name in _INTEGERS and x.is_floating_point() and x.numel():
                raise TypeError(f"{name} must hold integers, got {x.dtype}")
            if name in _INTEGERS:
                x = x.long()
            elif not x.is_floating_point():
                x = x.float()
            setattr(self, name, x)
        if not self.pairs.numel():
            self.pairs = self.pairs.reshape(0, 2)
        expect_shape("boxes", self.boxes, "KC", (None, 4))
        expect_shape("pairs", self.pairs, "RC", (None, 2))
        expect_shape("union_features", self.union_features, "RCHW", (len(self.pairs), None, UNION_SIDE, UNION_SIDE))
        per_box = {"features": "KC", "detector_probs": "KC", "box_frame": "K", "labels": "K", "object_scores": "K"}
        for name, axes in per_box.items():
            if (x := getattr(self, name)) is not None:
                expect_shape(name, x, axes, (len(self.boxes), None)[: len(axes)])

    def tensors(self) -> dict[str, Tensor]:
        """The fields that are not None, by name."""
        return {field.name: x for field in fields(self) if (x := getattr(self, field.name)) is not None}

    def pin_memory(self) -> "Detections":
        """A copy in pinned memory, from which a GPU copies without holding up the host. A `DataLoader` calls this."""
        return Detections(**{name: x.pin_memory() for name, x in self.tensors().items()})

    def to(self, *arguments: Any, **keywords: Any) -> "Detections":
        """A copy with `Tensor.to` applied to every field. Those that hold integers stay int64."""
        return Detections(**{name: x.to(*arguments, **keywords) for name, x in self.tensors().items()})
