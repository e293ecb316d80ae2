"""What is known of each object class: how often each predicate holds, and what follows each predicate."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear, autocast_disabled, is_unmodified, linear
from statm_models.families.stket.config import STKETConfig


def causes(config: STKETConfig) -> slice:
    """The predicates that transitions start from: all, or the contact predicates, which come last."""
    attention, spatial, _ = config.predicates
    first = 0 if config.transitions == "all" else attention + spatial
    return slice(first, sum(config.predicates))


def count_knowledge(videos: Iterable[tuple[np.ndarray, np.ndarray]], config: STKETConfig) -> tuple[Tensor, Tensor]:
    """The spatial table [classes, predicates] and the temporal one [classes, causes, predicates].

    Args:
        videos: for each, its rows' object classes and their multi-hot targets.
    """
    classes = config.object_classes
    predicates = sum(config.predicates)
    cause_range = causes(config)
    cause_count = cause_range.stop - cause_range.start
    spatial = np.zeros((classes, predicates))
    temporal = np.zeros((classes, cause_count, predicates))
    rows_of_class = np.zeros((classes, 1))
    videos_with_cause = np.zeros((classes, cause_count, 1))
    for labels, targets in videos:
        for label in np.unique(labels):
            held = targets[labels == label].astype(np.float64)
            spatial[label] += held.sum(axis=0)
            rows_of_class[label] += len(held)
            # A mean in each video, and then over the videos in which that cause occurs.
            before = held[:-1, cause_range]
            after = held[1:]
            occurrences = before.sum(axis=0)[:, None]
            temporal[label] += before.T @ after / occurrences.clip(min=1)
            videos_with_cause[label] += occurrences > 0
    spatial /= rows_of_class.clip(min=1)
    temporal /= videos_with_cause.clip(min=1)
    return torch.tensor(spatial).float(), torch.tensor(temporal).float()


@torch.no_grad()
def likely_causes(logits: Tensor, config: STKETConfig) -> Tensor:
    """The predicates that SKEL's logits take to hold, bool [rows, causes]."""
    attention, spatial, contact = logits.float().split(list(config.predicates), dim=1)

    def is_best(x: Tensor) -> Tensor:
        return torch.arange(x.shape[1], device=x.device) == x.argmax(dim=1, keepdim=True)

    contact_held = contact.sigmoid() >= config.contact_threshold
    if config.not_contacting is not None:
        # "Not contacting" holds only where it is the best, and then no other contact does.
        not_contacting = torch.arange(contact.shape[1], device=logits.device) == config.not_contacting
        is_apart = is_best(contact)[:, config.not_contacting, None]
        contact_held = torch.where(is_apart, not_contacting, contact_held & ~not_contacting)
    spatial_held = spatial.sigmoid() >= config.contact_threshold
    held = torch.cat([is_best(attention), spatial_held, contact_held], dim=1)
    return held[:, causes(config)]


class Knowledge(nn.Module):
    """A stack's tables, and the affine maps from their rows to embeddings. Only TKEL has a `temporal` table."""

    def __init__(self, config: STKETConfig, temporal: bool) -> None:
        super().__init__()
        predicates = sum(config.predicates)
        self.spatial = nn.Parameter(
            torch.zeros(config.object_classes, predicates), requires_grad=config.learn_knowledge
        )
        if temporal:
            cause_range = causes(config)
            shape = config.object_classes, cause_range.stop - cause_range.start, predicates
            self.temporal = nn.Parameter(torch.zeros(shape), requires_grad=config.learn_knowledge)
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
        unmodified = [layer for layer in self.maps if isinstance(layer, Linear) and is_unmodified(layer, Linear)]
        if len(unmodified) == len(self.maps) and all(layer.bias is not None for layer in unmodified):
            return _apply_composed(unmodified, x)
        for layer in self.maps:
            x = layer(x)
        return x


def _apply_composed(layers: Sequence[nn.Linear], x: Tensor) -> Tensor:
    """Apply the layers to `x` as one affine map, which is cheaper for many rows. No activation lies between them."""
    first, *rest = layers
    with autocast_disabled():
        affine = torch.cat([first.weight.T, first.bias[None]])  # the transposed weight, and last the bias
        for layer in rest:
            affine = linear(affine, layer.weight)
            affine = torch.cat([affine[:-1], affine[-1:] + layer.bias])
    return torch.addmm(affine[-1], x, affine[:-1])
