"""What is known of each object class: how often each predicate holds, and what follows each predicate."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear, is_unmodified, linear
from statm_models.families.stket.config import STKETConfig


def causes(config: STKETConfig) -> slice:
    """The predicates that transitions start from."""
    return slice(0 if config.transitions == "all" else sum(config.predicates[:2]), sum(config.predicates))


def count_knowledge(videos: Iterable[tuple[np.ndarray, np.ndarray]], config: STKETConfig) -> tuple[Tensor, Tensor]:
    """The spatial table [classes, predicates] and the temporal one [classes, causes, predicates].

    Args:
        videos: for each, its rows' object classes and their multi-hot targets.
    """
    classes, predicates, starts = config.object_classes, sum(config.predicates), causes(config)
    spatial, temporal = np.zeros((classes, predicates)), np.zeros((classes, starts.stop - starts.start, predicates))
    rows, seen = np.zeros((classes, 1)), np.zeros((*temporal.shape[:2], 1))
    for labels, targets in videos:
        for label in np.unique(labels):
            held = targets[labels == label].astype(np.float64)
            spatial[label] += held.sum(axis=0)
            rows[label] += len(held)
            # A mean in each video, and then over the videos in which that cause occurs.
            times = held[:-1, starts].sum(axis=0)[:, None]
            temporal[label] += held[:-1, starts].T @ held[1:] / times.clip(min=1)
            seen[label] += times > 0
    return torch.tensor(spatial / rows.clip(min=1)).float(), torch.tensor(temporal / seen.clip(min=1)).float()


@torch.no_grad()
def likely_causes(logits: Tensor, config: STKETConfig) -> Tensor:
    """The predicates that SKEL's logits take to hold, bool [rows, causes]."""
    attention, spatial, contact = logits.float().split(list(config.predicates), dim=1)

    def best(x: Tensor) -> Tensor:
        return torch.arange(x.shape[1], device=x.device) == x.argmax(dim=1, keepdim=True)

    held = contact.sigmoid() >= config.contact_threshold
    if config.not_contacting is not None:
        apart = torch.arange(contact.shape[1], device=logits.device) == config.not_contacting
        held = torch.where(best(contact)[:, config.not_contacting, None], apart, held & ~apart)
    return torch.cat([best(attention), spatial.sigmoid() >= config.contact_threshold, held], dim=1)[:, causes(config)]


class Knowledge(nn.Module):
    """The tables of one stack, and the affine maps that widen their rows."""

    def __init__(self, config: STKETConfig, temporal: bool) -> None:
        super().__init__()
        predicates, starts = sum(config.predicates), causes(config)
        self.spatial = nn.Parameter(torch.zeros(config.object_classes, predicates), config.learn_knowledge)
        if temporal:
            shape = config.object_classes, starts.stop - starts.start, predicates
            self.temporal = nn.Parameter(torch.zeros(shape), config.learn_knowledge)
        widths = pairwise((predicates, *config.knowledge_dims, config.dim))
        self.maps = nn.ModuleList(Linear(*pair) for pair in widths)

    def forward(self, labels: Tensor, held: Tensor | None = None) -> Tensor:
        """Knowledge embeddings, [rows, dim].

        Args:
            labels: [rows], object classes.
            held: bool [rows, causes]. A row gets what follows these predicates, or the spatial table's if it has none.
        """
        x = self.spatial.index_select(0, labels)
        if held is not None:
            count = held.sum(dim=1, keepdim=True)
            mean = (self.temporal.index_select(0, labels) * held[:, :, None]).sum(dim=1) / count.clamp(min=1)
            x = torch.where(count > 0, mean, x)
        plain = [layer for layer in self.maps if isinstance(layer, Linear) and is_unmodified(layer, Linear)]
        if len(plain) == len(self.maps) and all(layer.bias is not None for layer in plain):
            return _through_product(plain, x)
        for layer in self.maps:
            x = layer(x)
        return x


def _through_product(layers: Sequence[nn.Linear], x: Tensor) -> Tensor:
    """No activation lies between the layers, so the unit vectors go through them in place of all the rows."""
    first, *rest = layers
    with torch._C._DisableAutocast():
        images = torch.cat([first.weight.T, first.bias[None]])
        for layer in rest:
            images = linear(images, layer.weight)
            images = torch.cat([images[:-1], images[-1:] + layer.bias])
    return torch.addmm(images[-1], x, images[:-1])
