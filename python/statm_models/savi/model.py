"""The video model: SAVi (Kipf et al., 2022) with STATM as its predictor."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels import STATM, RingMemory, SlotAttention
from statm_models.savi.config import SAViConfig
from statm_models.savi.decoder import ConvDecoder, PixelDecoder
from statm_models.savi.encoder import Encoder
from statm_models.savi.initial_slots import LearnedSlots, initial_slots

# Bicubic resizing leaves [0, 1] a little; 0 to 255, or a normalised video, leaves it by far.
_OVERSHOOT = 0.5


class State(NamedTuple):
    """All that crosses from one chunk of a video to the next. No call changes it, so it can be used again."""

    predicted: Tensor  # [B, N, D], for the next frame
    memory: RingMemory | None
    absent: Tensor  # bool [B, N]: the slots that are copies of the background's

    def detach(self) -> "State":
        """The same state, cut off from autograd, as for truncated backpropagation."""
        memory = self.memory
        if memory is not None:
            # Rebuilt from its tensors, so that a stream from inference becomes a value that training can continue.
            memory = RingMemory.from_tensors(*memory.detach().tensors(), unlimited=memory.capacity is None)
        return State(self.predicted.detach(), memory, self.absent)


class Tracks(NamedTuple):
    slots: Tensor  # [B, T, N, D], corrected by each frame
    predicted: Tensor  # [B, T, N, D], for the frame after each
    state: State
    attention: Tensor | None  # [B, T, N, rows, columns], the corrector's last softmax over slots


class Output(NamedTuple):
    slots: Tensor
    predicted: Tensor
    masks: Tensor  # [B, T, N, size, size], a softmax over slots
    targets: dict[str, Tensor]  # each [B, T, channels, size, size]
    state: State


class SAVi(nn.Module):
    """For each frame, slot attention corrects the slots and STATM predicts the next; a decoder gives their masks."""

    def __init__(self, config: SAViConfig) -> None:
        super().__init__()
        self._config = config
        self.initial_slots = initial_slots(config)
        self.encoder = Encoder(config)
        self.corrector = SlotAttention(config.dim, self.encoder.channels, config.iterations, config.corrector_qkv_dim)
        block = ("dim", "heads", "qkv_dim", "mlp_dim", "capacity", "fusion", "temporal", "norm", "residual")
        self.predictor = STATM(**{name: getattr(config, name) for name in block})
        self.decoder = ConvDecoder(config) if config.decoder == "conv" else PixelDecoder(config)

    @property
    def config(self) -> SAViConfig:
        return replace(self._config, capacity=self.predictor.capacity)

    def forward(
        self, video: Tensor, boxes: Tensor | None = None, *, masks: Tensor | None = None, state: State | None = None
    ) -> Output:
        """Track and decode a clip, or its next chunk.

        Args:
            video: [B, T, 3, size, size] in [0, 1].
            boxes: [B, N - 1, 4], the first frame's (top, left, bottom, right) in [0, 1]; zeros for an absent object.
            masks: in place of boxes if `first_slots` is "masks": the first frame's, bool [B, N - 1, size, size].
            state: in place of either, the `state` that the chunk before returned.
        """
        tracks = self.track(video, boxes, masks=masks, state=state)
        return Output(tracks.slots, tracks.predicted, *self.decode(tracks), tracks.state)

    def track(
        self,
        video: Tensor,
        boxes: Tensor | None = None,
        *,
        masks: Tensor | None = None,
        state: State | None = None,
        return_attention: bool = False,
    ) -> Tracks:
        """`forward` without the decoder, which is most of its cost."""
        self._check_video(video)
        prediction, memory, absent = self._start(video, boxes, masks, state)
        corrected, predicted, attention = [], [], []
        for features in self.encoder(video).unbind(1):
            if self._config.anchor and isinstance(self.initial_slots, LearnedSlots):
                prediction = prediction + self._config.anchor * (self.initial_slots.slots - prediction)
            slots = self.corrector(prediction, features, return_attention)
            if return_attention:
                slots, shares = slots
                attention.append(_tie(shares, absent).unflatten(2, (self.encoder.side, -1)))
            slots = _tie(slots, absent)
            prediction, memory = self.predictor(slots, memory)
            prediction = _tie(prediction, absent)
            corrected.append(slots)
            predicted.append(prediction)
        maps = torch.stack(attention, dim=1) if return_attention else None
        return Tracks(
            torch.stack(corrected, dim=1), torch.stack(predicted, dim=1), State(prediction, memory, absent), maps
        )

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        """The `masks` and `targets` of `Output`."""
        decoded = self.decoder(tracks.slots)
        masks = _tie(decoded[:, :, :, 0].movedim(1, 2), tracks.state.absent).movedim(2, 1).softmax(dim=2)
        mixed = (masks[:, :, :, None] * decoded[:, :, :, 1:]).sum(dim=2)
        channels = self.decoder.targets
        return masks, dict(zip(channels, mixed.split(list(channels.values()), dim=2), strict=True))

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decode(tracks)[0]

    @torch.no_grad()
    def labels(self, tracks: Tracks) -> Tensor:
        """Each pixel's slot, [B, T, size, size]."""
        logits = (self.decoder(slots)[:, 0, :, 0] for slots in tracks.slots.split(1, dim=1))
        return torch.stack([_tie(frame, tracks.state.absent).max(dim=1).indices for frame in logits], dim=1)

    def squared_errors(self, tracks: Tracks, targets: dict[str, Tensor], counted: Tensor) -> dict[str, Tensor]:
        """The paper's loss by target: summed over pixels and the frames `counted`, bool [B, T]; a mean over clips."""
        return {
            name: ((decoded.float() - targets[name]).square().sum(dim=(2, 3, 4)) * counted).sum() / len(counted)
            for name, decoded in self.decode(tracks)[1].items()
        }

    def _check_video(self, video: Tensor) -> None:
        size = self._config.size
        if video.shape[2:] != (3, size, size):
            raise ValueError(f"video must have shape [B, T, 3, {size}, {size}], got {list(video.shape)}")
        if video.numel() == 0:
            raise ValueError(f"video must have at least one clip and one frame, got {list(video.shape)}")
        if not video.is_floating_point():
            raise TypeError(f"video must be floating-point in [0, 1], got {video.dtype}; divide it by 255")
        if not torch.compiler.is_compiling():
            low, high = torch.stack(video.detach().aminmax()).tolist()
            if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
                raise ValueError(f"video must lie in [0, 1], with no other normalisation; it spans {low:g} to {high:g}")

    def _start(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None, state: State | None) -> State:
        if state is None:
            slots, absent = self.initial_slots(video, boxes, masks)
            state = State(slots, RingMemory(self.predictor.capacity), absent)
        elif boxes is not None or masks is not None:
            raise ValueError("boxes or masks start a clip and state continues one; give only one of them")
        elif not isinstance(state, State):
            raise TypeError(f"state must be the .state of an earlier output, got {type(state).__name__}")
        elif len(state.predicted) != len(video):
            raise ValueError(f"state is of {len(state.predicted)} clips, but video has {len(video)}")
        if state.memory is None:
            return state
        if not torch.is_grad_enabled():
            return state._replace(memory=state.memory.stream())
        if state.memory.is_stream:
            raise RuntimeError("this state was made with gradients off; use torch.no_grad() again, or state.detach()")
        return state


def _tie(per_slot: Tensor, absent: Tensor) -> Tensor:
    """Copy slot 0 of [B, N, ...] over the absent slots.

    They are equal in exact arithmetic, but a matrix product may round its rows differently, and an argmax would then
    scatter the background over their labels.
    """
    return torch.where(absent.view(*absent.shape, *[1] * (per_slot.ndim - 2)), per_slot[:, :1], per_slot)
