"""STKET's losses on packed videos."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.toolkit import expect_shape
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.groups import on_device

GROUPS = ("attention", "spatial", "contact")


def predicate_losses(
    logits: Mapping[str, Tensor], targets: Sequence[Tensor | np.ndarray], counts: list[int], config: STKETConfig
) -> dict[str, Tensor]:
    """A loss for each output and each group of predicates, named such as "sta/contact".

    Args:
        logits: by output, each [rows, predicates].
        targets: for each video, multi-hot [its rows, predicates].
        counts: the rows of each video.
    """
    if len(targets) != len(counts):
        raise ValueError(f"there are {len(counts)} videos, but targets for {len(targets)}")
    stacked = torch.stack(list(logits.values()))
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    tensors = [torch.as_tensor(target).to(stacked, non_blocking=stacked.is_cuda) for target in targets]
    for target, count in zip(tensors, counts, strict=True):
        expect_shape("targets", target, "RP", (count, stacked.shape[2]))
    sizes = list(config.predicates)
    attention, spatial, contact = stacked.split(sizes, dim=2)
    true_attention, true_spatial, true_contact = torch.cat(tensors).split(sizes, dim=1)
    multi_label_loss = _margin if config.loss == "margin" else _cross_entropy
    per_row = [
        -(attention.log_softmax(dim=2) * true_attention).sum(dim=2),
        multi_label_loss(spatial, true_spatial),
        multi_label_loss(contact, true_contact),
    ]
    means = (torch.stack(per_row, dim=1) * _row_weights(counts, stacked)).sum(dim=2)  # [outputs, groups]
    return {f"{name}/{group}": means[i, j] for i, name in enumerate(logits) for j, group in enumerate(GROUPS)}


def object_loss(logits: Tensor, labels: Sequence[Tensor]) -> Tensor:
    """The cross-entropy of the classifier's logits, [boxes, classes], with each video's `labels`."""
    all_labels = torch.cat([x.to(logits.device, non_blocking=logits.is_cuda) for x in labels])
    per_box = functional.cross_entropy(logits, all_labels, reduction="none")
    return (per_box * _row_weights([len(x) for x in labels], per_box)).sum()


def _row_weights(counts: list[int], like: Tensor) -> Tensor:
    """Weights that turn a sum over rows into a mean within each video, and then over the videos."""
    weights = 1 / (np.repeat(counts, counts) * len(counts))
    return on_device(weights, like.device).to(like.dtype)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, target.expand_as(logits), reduction="none").mean(dim=2)


def _margin(logits: Tensor, target: Tensor) -> Tensor:
    """Over every pair of a predicate that holds and one that does not. Probabilities never clear the margin of 1."""
    probs = logits.sigmoid()
    shortfall = 1 - probs[..., None] + probs[..., None, :]
    return (shortfall * target[:, :, None] * (1 - target[:, None])).sum(dim=(2, 3)) / target.shape[1]
