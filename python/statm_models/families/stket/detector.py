"""The frozen Faster R-CNN that STTran trained on Action Genome, from torchvision's parts.

torchvision's own `FasterRCNN` differs from it in the stem, the strides, the anchors and all box arithmetic.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision import ops
from torchvision.models.resnet import Bottleneck, resnet101

from statm_kernels.toolkit import float32_math, is_unmodified, submodules
from statm_models.families.stket.config import PERSON, UNION_SIDE

CLASSES = 37
_MEAN_BGR = (102.9801, 115.9465, 122.7717)
_STRIDE = 16
_ANCHOR_SIDES = ((23, 12), (16, 16), (11, 22))
_ANCHOR_SCALES = (4, 8, 16, 32)
# For the region proposals.
_MAX_ANCHORS_BEFORE_NMS = 6000
_MAX_PROPOSALS = 100
_PROPOSAL_IOU = 0.7
# For the detections of each class.
_DELTA_FACTORS = (0.1, 0.1, 0.2, 0.2)
_MIN_SCORE = 0.1
_CLASS_IOU = 0.4
_MAX_ASPECT = 8


class View(NamedTuple):
    """A frame as the detector sees it."""

    maps: Tensor  # [1, 1024, rows, columns]
    height: int
    width: int
    scale: float  # its pixels to one of the frame's


class Described(NamedTuple):
    """K boxes of one frame, with what the detector makes of each."""

    boxes: Tensor  # [K, 4], in the frame's pixels
    features: Tensor  # [K, 2048]
    probs: Tensor  # [K, 36], without the background


def prepare(frame: Tensor, short_side: int) -> tuple[Tensor, float]:
    """uint8 RGB [3, height, width] as the network takes it, and its scale."""
    sides = frame.shape[1:]
    if max(sides) > _MAX_ASPECT * min(sides):
        raise ValueError(f"a frame of {sides[1]}x{sides[0]} is too narrow; its sides may differ {_MAX_ASPECT} times")
    scale = short_side / min(sides)
    image = frame.flip(0) - torch.tensor(_MEAN_BGR, device=frame.device)[:, None, None]
    # Pixels are sampled by the scale itself, and not by the ratio of the rounded sizes.
    size = [round(side * scale) for side in sides]
    return torch.ops.aten.upsample_bilinear2d(image[None], size, False, scale, scale), scale


def anchors() -> Tensor:
    """The anchor boxes of the top left cell, [12, 4]."""
    halves = torch.tensor([(w * s / 2, h * s / 2) for w, h in _ANCHOR_SIDES for s in _ANCHOR_SCALES])
    return torch.cat([8 - halves, 7 + halves], dim=1)


def regions(maps: Tensor, boxes: Tensor, scale: float) -> Tensor:
    """Pool `maps` under boxes [K, 4], which `scale` takes to the view's pixels: [K, 1024, 7, 7]."""
    return ops.roi_align(maps, [boxes.to(maps) * scale], UNION_SIDE, 1 / _STRIDE, 0, aligned=False)


def union_features(maps: Tensor, boxes: Tensor, pairs: Tensor, scale: float) -> Tensor:
    """`regions` of the box around each pair of `boxes`. `pairs` is [R, 2]."""
    both = boxes[pairs]
    top_left = both[:, :, :2].amin(dim=1)
    bottom_right = both[:, :, 2:].amax(dim=1)
    return regions(maps, torch.cat([top_left, bottom_right], dim=1), scale)


class Detector(nn.Module):
    """Calling it runs the backbone on one frame, and the other methods take the `View` that it returns.

    Its layers are named as in the published file. Call `freeze` after loading that.
    It never uses TF32, whatever torch's settings are, as that changes which boxes it proposes.
    """

    def __init__(self) -> None:
        super().__init__()
        resnet = resnet101()
        for stage in (resnet.layer2, resnet.layer3, resnet.layer4):
            # As in Caffe's ResNet, a stage's stride is in its first convolution.
            stage[0].conv1.stride = (2, 2)
            stage[0].conv2.stride = (1, 1)
        stem = resnet.conv1, resnet.bn1, resnet.relu, nn.MaxPool2d(3, 2, ceil_mode=True)
        self.RCNN_base = nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3)
        self.RCNN_top = nn.Sequential(resnet.layer4)
        count = len(_ANCHOR_SIDES) * len(_ANCHOR_SCALES)
        heads = {"RPN_cls_score": nn.Conv2d(512, 2 * count, 1), "RPN_bbox_pred": nn.Conv2d(512, 4 * count, 1)}
        self.RCNN_rpn = nn.ModuleDict({"RPN_Conv": nn.Conv2d(1024, 512, 3, padding=1), **heads})
        self.RCNN_cls_score = nn.Linear(2048, CLASSES)
        self.RCNN_bbox_pred = nn.Linear(2048, 4 * CLASSES)

    def freeze(self) -> "Detector":
        """Fold each norm into the convolution before it, unless the user has changed either."""
        self.eval()
        for parent in list(self.modules()):
            for conv_name, norm_name in _consecutive(parent):
                conv = getattr(parent, conv_name)
                norm = getattr(parent, norm_name)
                if is_unmodified(conv, nn.Conv2d) and is_unmodified(norm, nn.BatchNorm2d):
                    setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(parent, norm_name, nn.Identity())
        return self.requires_grad_(False).to(memory_format=torch.channels_last)

    @float32_math(tf32=False)
    def forward(self, frame: Tensor, short_side: int = 600) -> View:
        """Run the backbone on a uint8 RGB frame [3, height, width], resized to that `short_side`."""
        image, scale = prepare(frame.to(next(self.parameters()).device), short_side)
        maps = self.RCNN_base(image.contiguous(memory_format=torch.channels_last))
        return View(maps.contiguous(), image.shape[2], image.shape[3], scale)

    @float32_math(tf32=False)
    def describe(self, view: View, boxes: Tensor) -> Described:
        """The features and class probabilities of given boxes, [K, 4] in the frame's pixels."""
        features = self.box_features(view.maps, boxes, view.scale)
        return Described(boxes.to(features), features, self.RCNN_cls_score(features)[:, 1:].softmax(dim=1))

    @float32_math(tf32=False)
    def box_features(self, maps: Tensor, boxes: Tensor, scale: float) -> Tensor:
        """[K, 2048], for the arguments of `regions`."""
        pooled = regions(maps, boxes, scale).contiguous(memory_format=torch.channels_last)
        return self.RCNN_top(pooled).mean(dim=(2, 3))

    @float32_math(tf32=False)
    def objectness(self, view: View) -> tuple[Tensor, Tensor]:
        """Each anchor's score [rows, columns, 12] and offsets [rows, columns, 12, 4]."""
        hidden = self.RCNN_rpn["RPN_Conv"](view.maps).relu()
        logits = self.RCNN_rpn["RPN_cls_score"](hidden)[0].movedim(0, 2)
        deltas = self.RCNN_rpn["RPN_bbox_pred"](hidden)[0].movedim(0, 2)
        background, foreground = logits.chunk(2, dim=2)
        return (foreground - background).sigmoid(), deltas.unflatten(2, (-1, 4))

    def propose(self, view: View) -> Tensor:
        """The region proposals, [at most 100, 4] in the view's pixels."""
        scores, deltas = self.objectness(view)
        cells = torch.cartesian_prod(*(torch.arange(side, device=scores.device) for side in scores.shape[:2]))
        shifts = _STRIDE * cells.flip(1).repeat(1, 2)  # (x, y, x, y) of each cell
        placed = shifts[:, None] + anchors().to(scores)
        scores, order = scores.flatten().topk(min(_MAX_ANCHORS_BEFORE_NMS, scores.numel()))
        boxes = _apply_deltas(placed.flatten(0, 1)[order], deltas.flatten(0, 2)[order], view)
        return boxes[_nms(boxes, scores, _PROPOSAL_IOU)[:_MAX_PROPOSALS]]

    @float32_math(tf32=False)
    def detect(self, view: View) -> Described:
        """Find the objects, ordered by class and falling score. Each has its proposal's features and probabilities."""
        proposals = self.propose(view)
        features = self.box_features(view.maps, proposals, 1)
        logits = self.RCNN_cls_score(features)
        deltas = self.RCNN_bbox_pred(features).unflatten(1, (CLASSES, 4))
        boxes = _apply_deltas(proposals[:, None], deltas * deltas.new_tensor(_DELTA_FACTORS), view) / view.scale
        scores = logits.softmax(dim=1)
        # The rows of `likely` and of each part of `chosen` are (proposal, class).
        chosen = [torch.zeros(0, 2, dtype=torch.int64, device=logits.device)]
        likely = (scores > _MIN_SCORE).nonzero()
        likely_proposals, likely_labels = likely.T
        for label in likely_labels[likely_labels > 0].unique().tolist():
            in_class = likely_labels == label
            candidates = likely_proposals[in_class]
            best = likely[in_class][_nms(boxes[candidates, label], scores[candidates, label], _CLASS_IOU)]
            chosen.append(best[:1] if label == PERSON else best)
        source, labels = torch.cat(chosen).T
        return Described(boxes[source, labels], features[source], logits[source, 1:].softmax(dim=1))


def _consecutive(parent: nn.Module) -> list[tuple[str, str]]:
    """Each pair of children's names, of which the second alone takes the first one's output."""
    if is_unmodified(parent, Bottleneck):
        return [(f"conv{number}", f"bn{number}") for number in (1, 2, 3)]
    return list(pairwise(submodules(parent))) if is_unmodified(parent, nn.Sequential) else []


def _apply_deltas(boxes: Tensor, deltas: Tensor, view: View) -> Tensor:
    """The 1 that is added to the sides is not taken off again. The weights were trained so."""
    sides = boxes[..., 2:] - boxes[..., :2] + 1
    centres = boxes[..., :2] + sides * (0.5 + deltas[..., :2])
    halves = sides * deltas[..., 2:].exp() / 2
    corners = torch.cat([centres - halves, centres + halves], dim=-1)
    return corners.clamp(min=0).minimum(corners.new_tensor([view.width - 1, view.height - 1] * 2))


def _nms(boxes: Tensor, scores: Tensor, iou: float) -> Tensor:
    return ops.nms(torch.cat([boxes[:, :2], boxes[:, 2:] + 1], dim=1), scores, iou)
