"""The model: SKEL within frames, TKEL across neighbouring frames, and STA along each object's past."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from statm_kernels.toolkit import Linear
from statm_models.families.stket import groups
from statm_models.families.stket.classifier import ObjectClassifier
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.detections import Detections
from statm_models.families.stket.folding import folded
from statm_models.families.stket.groups import on_device
from statm_models.families.stket.knowledge import Knowledge, likely_causes
from statm_models.families.stket.layers import Stack
from statm_models.families.stket.losses import object_loss, predicate_losses
from statm_models.families.stket.pairs import PairEncoder
from statm_models.families.stket.rows import concatenated, rows_of


class Relations(NamedTuple):
    """What STKET returns. Rows are all the videos' pairs, in order."""

    scores: Tensor  # [rows, predicates]: logits for attention, and then probabilities
    counts: list[int]  # the rows of each video
    # By "skel", "skel_knowledge", "tkel", "tkel_knowledge" and "sta", as far as the model has them.
    logits: dict[str, Tensor]
    hidden: dict[str, Tensor]  # what each of those is computed from, and the "pair" representation


class STKET(nn.Module):
    """STKET (Pu et al., 2024) scores the predicates between each frame's person and its objects, from `Detections`."""

    def __init__(self, config: STKETConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.dim
        self.pairs = PairEncoder(config)
        self.classifier = ObjectClassifier(config)
        self.skel = Stack(config, config.skel_layers)
        self.skel_knowledge = Knowledge(config, temporal=False)
        if config.tkel_layers:
            self.tkel = Stack(config, config.tkel_layers, positions=2)
            self.tkel_knowledge = Knowledge(config, temporal=True)
        if config.sta_layers:
            self.sta = Stack(config, config.sta_layers, config.window, config.sta_feed_forward)
            self.merge = Linear(2 * dim, dim) if config.sta_input == "concat" and config.tkel_layers else None
        stacks = (name for name in ("skel", "tkel", "sta") if getattr(config, f"{name}_layers"))
        self.heads = nn.ModuleDict({name: Linear(dim, sum(config.predicates)) for name in stacks})

    def forward(self, videos: Sequence[Detections] | Detections) -> Relations:
        """Videos are packed with no padding, and each gives what it gives alone."""
        if torch.compiler.is_exporting():
            raise NotImplementedError("STKET cannot be exported: it groups rows on the host, by the detections' values")
        videos = [videos] if isinstance(videos, Detections) else videos
        config = self.config
        like = next(self.parameters())
        device = like.device
        rows = rows_of(videos, config)
        previous = groups.neighbours(rows, config)
        labels = on_device(rows.label, device)
        hidden = {
            "pair": self.pairs(
                concatenated(videos, "features", like), concatenated(videos, "union_features", like), rows
            )
        }

        if config.spatial_knowledge:
            hidden["skel_knowledge"] = self.skel_knowledge(labels)
        x = self.skel(hidden["pair"], groups.frames(rows, device), hidden.get("skel_knowledge"))
        hidden["skel"] = x
        logits = {"skel": self.heads["skel"](x)}
        last = "skel"

        if config.tkel_layers:
            windows, in_earlier_frame = groups.windows(rows, device)
            knowledge = None
            if config.temporal_knowledge:
                assert windows.members is not None
                knowledge, hidden["tkel_knowledge"] = self._temporal_knowledge(
                    logits["skel"], labels, windows.members, in_earlier_frame, previous
                )
            hidden["tkel"] = self.tkel(x, windows, knowledge)
            last = "tkel"

        if config.sta_layers:
            if config.tkel_layers:
                x = (x + hidden["tkel"]) / 2 if self.merge is None else self.merge(torch.cat([x, hidden["tkel"]], 1))
            hidden["sta"] = self.sta(x, groups.chains(rows, previous, config, device))
            last = "sta"

        for name, output in hidden.items():
            if name not in ("pair", "skel"):
                logits[name] = self.heads[name.removesuffix("_knowledge")](output)
        return Relations(self.scores_from(logits[last]), rows.counts, logits, hidden)

    def _temporal_knowledge(
        self, skel_logits: Tensor, labels: Tensor, members: Tensor, in_earlier_frame: Tensor, previous: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Each token's knowledge, [tokens, dim]; and what each row's previous occurrence foresees, [rows, dim]."""
        held = likely_causes(skel_logits, self.config)
        previous_or_own = on_device(np.where(previous < 0, np.arange(len(labels)), previous), labels.device)
        # Both come from one call.
        embedded = self.tkel_knowledge(
            labels[torch.cat([members, previous_or_own])],
            torch.cat([held[members] & in_earlier_frame[:, None], held[previous_or_own]]),
        )
        by_token, by_row = embedded.split([len(members), len(labels)])
        return by_token, by_row

    def folded(self) -> Self:
        """A faster copy for inference, in which each projection's two affine maps are multiplied into one.

        It is frozen, in evaluation mode, and shares nothing with this model: fold again after changing a weight.

        Raises:
            ValueError: if a module has hooks or is pruned, or a projection is parametrized or replaced.
        """
        return folded(self)

    def scores_from(self, logits: Tensor) -> Tensor:
        """`Relations.scores` for one of `Relations.logits`: attention stays logits, and the rest get a sigmoid."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        attention, _, _ = self.config.predicates
        return torch.cat([logits[:, :attention], logits[:, attention:].sigmoid()], dim=1)

    def losses(self, videos: Sequence[Detections], targets: Sequence[Tensor | np.ndarray]) -> dict[str, Tensor]:
        """Each is a mean within every video and then over the videos. Training minimises their sum.

        Args:
            videos: with true labels, and the annotated pairs.
            targets: for each video, multi-hot [pairs, predicates].
        """
        config = self.config
        out = self(videos)
        supervised = {name: x for name, x in out.logits.items() if config.knowledge_losses or "knowledge" not in name}
        losses = predicate_losses(supervised, targets, out.counts, config)
        if config.protocol != "predcls":
            losses["object"] = object_loss(self.classifier(videos), [video.labels for video in videos])
        return losses

    @torch.no_grad()
    def set_knowledge(self, spatial: Tensor, temporal: Tensor) -> None:
        """Start from the tables of `count_knowledge`."""
        self.skel_knowledge.spatial.copy_(spatial)
        if self.config.tkel_layers:
            self.tkel_knowledge.spatial.copy_(spatial)
            self.tkel_knowledge.temporal.copy_(temporal)
