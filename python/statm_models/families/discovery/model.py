"""`Discovery`: slots that were fitted to one video, and their loop over its frames."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import RingMemory, slot_attention
from statm_models.families.discovery.clustering import kmeans
from statm_models.families.discovery.config import PARTS, DiscoveryConfig
from statm_models.families.discovery.edges import labels_along_edges
from statm_models.families.discovery.encoder import PatchEncoder
from statm_models.families.discovery.grouping import group_parts
from statm_models.families.discovery.look_alikes import Track, follow
from statm_models.families.discovery.recall import remember

# Of the softmax in which parts compete for a patch by their cosines.
TEMPERATURE = 0.1
# A group is expected where it has lately been, give or take this many patches.
_REACH = 2
_HALF_LIFE = 4.0
# Added to that expectation, so that clear evidence can put a group anywhere, as after a cut.
_SURPRISE = 0.5


class State(NamedTuple):
    """All that crosses from one frame to the next. No call changes it, so it can be used again."""

    recalled: Tensor  # [N, rows, columns]: where each group has lately been
    memory: RingMemory  # of the groups' masks
    tracks: Mapping[int, Track]  # for each group that has several slots


class Output(NamedTuple):
    """What the model finds in a frame. From `forward`, each tensor has a leading axis of frames."""

    labels: Tensor  # uint8 [height, width], each pixel's slot
    slots: Tensor  # [N, C], the mean feature under each slot's attention; zeros for an unused slot
    attention: Tensor  # [N, rows, columns], each slot's share of each patch
    state: State


class Discovery(nn.Module):
    """Parts compete for a frame's patches. Parts make up groups, and a group has a slot for each of its objects.

    `fit` sets the buffers, and nothing is trained. `Grouping` describes them.
    """

    centres: Tensor
    group_of_part: Tensor
    group_of_slot: Tensor
    min_area: Tensor

    def __init__(self, config: DiscoveryConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = PatchEncoder(config.backbone, config.patches)
        self.register_buffer("centres", torch.zeros(PARTS, self.encoder.backbone.dim))
        self.register_buffer("group_of_part", torch.zeros(PARTS, dtype=torch.int64))
        self.register_buffer("group_of_slot", torch.zeros(config.slots, dtype=torch.int64))
        self.register_buffer("min_area", torch.zeros(config.slots))

    def encode(self, pixels: Tensor) -> Tensor:
        """The features [rows, columns, C] of a frame, uint8 [3, height, width]."""
        return self.encoder(self.encoder.resize(pixels).to(self.centres.device))

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Fit the slots to the features [T, rows, columns, C] of some frames from all over a video."""
        with torch.autocast(features.device.type, enabled=False), torch.autocast("cpu", enabled=False):
            self.centres = kmeans(features.flatten(0, 2), PARTS)
            logits = (features @ self.centres.T / TEMPERATURE).cpu()
            # Flat colours give equal centres. Those that win no patch are in no group, so they must take no share.
            wins = logits.argmax(dim=3).flatten().bincount(minlength=PARTS)
            masks = logits.masked_fill(wins == 0, -torch.inf).softmax(dim=3)
            grouping = group_parts(self.centres.cpu(), masks, features.cpu(), self.config.slots)
        self.group_of_part = grouping.group_of_part.to(features.device)
        self.group_of_slot = grouping.group_of_slot.to(features.device)
        self.min_area = grouping.min_area.to(features.device)

    def forward(self, video: Tensor, *, state: State | None = None) -> Output:
        """Track a clip, or its next chunk.

        Args:
            video: uint8 [T, 3, height, width] of any size, as `read_video` gives it.
            state: the `state` that the chunk before returned.
        """
        if video.dtype != torch.uint8 or video.ndim != 4 or video.shape[1] != 3 or video.numel() == 0:
            raise ValueError(f"video must be uint8 [T, 3, height, width], got {video.dtype} {list(video.shape)}")
        outputs = []
        for pixels in video.cpu():
            outputs.append(self.step(pixels, self.encode(pixels), state))
            state = outputs[-1].state
        return Output(
            labels=torch.stack([output.labels for output in outputs]),
            slots=torch.stack([output.slots for output in outputs]),
            attention=torch.stack([output.attention for output in outputs]),
            state=outputs[-1].state,
        )

    @torch.no_grad()
    def step(self, pixels: Tensor, features: Tensor, state: State | None) -> Output:
        """One frame, uint8 [3, height, width], with the `features` that `encode` gave. None starts a video."""
        # Mixed precision is for the backbone. Here it would round positions and close cosines.
        with torch.autocast(features.device.type, enabled=False), torch.autocast("cpu", enabled=False):
            seen = self._group_masks(features)
            if state is None:
                state = State(torch.ones_like(seen), RingMemory(self.config.capacity), {})
            elif state.recalled.shape != seen.shape:
                raise ValueError("state is of a video with another aspect ratio, or of another model")
            expected = functional.avg_pool2d(state.recalled, 2 * _REACH + 1, 1, _REACH, count_include_pad=False)
            group_masks = functional.normalize(seen * (expected + _SURPRISE), p=1, dim=0)
            # What was seen is stored, and not what was believed, so that a mistake does not feed itself.
            recalled, memory = remember(state.memory, seen.flatten(1), seen.new_ones(len(seen)), _HALF_LIFE)
            attention, tracks = self._slot_masks(group_masks, features, state.tracks)
            slots = functional.normalize(attention.flatten(1), p=1, dim=1) @ features.flatten(0, 1)
            labels = labels_along_edges(attention, pixels)
        return Output(labels, slots, attention, State(recalled.view_as(seen), memory, tracks))

    def _group_masks(self, features: Tensor) -> Tensor:
        """Each group's share of each patch by its looks alone, [N, rows, columns]. N bounds the number of groups."""
        _, part_masks = slot_attention(
            self.centres[None],
            features.flatten(0, 1)[None],
            scale=1 / TEMPERATURE,
            slot_mask=self.group_of_part[None] >= 0,
            return_masks=True,
        )
        groups = torch.arange(self.config.slots, device=features.device)
        members = (groups[:, None] == self.group_of_part).float()
        return (members @ part_masks[0]).unflatten(1, features.shape[:2])

    def _slot_masks(
        self, group_masks: Tensor, features: Tensor, tracks: Mapping[int, Track]
    ) -> tuple[Tensor, dict[int, Track]]:
        """Each slot's share of each patch, [N, rows, columns], and the next `tracks`."""
        masks = torch.zeros_like(group_masks)
        next_tracks = {}
        group_of_slot = self.group_of_slot.tolist()
        for group, mask in enumerate(group_masks):
            slots = [slot for slot, own in enumerate(group_of_slot) if own == group]
            if len(slots) == 1:
                masks[slots[0]] = mask
            elif slots:
                track = tracks.get(group) or Track.empty(len(slots), features.shape[2], self.config.capacity)
                nearest, next_tracks[group] = follow(mask.cpu(), features.cpu(), self.min_area[group].item(), track)
                masks[slots] = mask * functional.one_hot(nearest, len(slots)).movedim(2, 0).to(mask.device)
        return masks, next_tracks
