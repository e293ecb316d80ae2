"""The video model: SAVi (Kipf et al., 2022) with STATM as its predictor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels import STATM, RingMemory, SlotAttention
from statm_models.savi.config import SAViConfig
from statm_models.savi.decoder import ConvDecoder, PixelDecoder
from statm_models.savi.encoder import Encoder
from statm_models.savi.initial_slots import BoxSlots, LearnedSlots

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
        self.config = config
        self.initial_slots = (
            BoxSlots(config.dim, config.box_mlp_dim, config.standardize)
            if config.learned_slots is None
            else LearnedSlots(config.learned_slots, config.dim)
        )
        self.encoder = Encoder(config)
        self.corrector = SlotAttention(config.dim, self.encoder.channels, config.iterations, config.corrector_qkv_dim)
        block = ("dim", "heads", "qkv_dim", "mlp_dim", "capacity", "fusion", "temporal", "norm", "residual")
        self.predictor = STATM(**{name: getattr(config, name) for name in block})
        self.decoder = ConvDecoder(config) if config.decoder == "conv" else PixelDecoder(config)

    def forward(self, video: Tensor, boxes: Tensor | None = None, *, state: State | None = None) -> Output:
        """Track and decode a clip, or its next chunk.

        Args:
            video: [B, T, 3, size, size] in [0, 1].
            boxes: [B, N - 1, 4], the first frame's (top, left, bottom, right) in [0, 1]; zeros for an absent object.
            state: in place of boxes, the `state` that the chunk before returned.
        """
        slots, predicted, state = self.track(video, boxes, state=state)
        decoded = self.decoder(slots)
        masks = _tie(decoded[:, :, :, 0].movedim(1, 2), state.absent).movedim(2, 1).softmax(dim=2)
        mixed = (masks[:, :, :, None] * decoded[:, :, :, 1:]).sum(dim=2)
        channels = self.decoder.targets
        targets = dict(zip(channels, mixed.split(list(channels.values()), dim=2), strict=True))
        return Output(slots, predicted, masks, targets, state)

    def track(self, video: Tensor, boxes: Tensor | None = None, *, state: State | None = None) -> Tracks:
        """`forward` without the decoder, which is most of its cost."""
        self._check_video(video)
        prediction, memory, absent = self._start(video, boxes, state)
        corrected, predicted = [], []
        for features in self.encoder(video).unbind(1):
            if self.config.anchor and isinstance(self.initial_slots, LearnedSlots):
                prediction = prediction + self.config.anchor * (self.initial_slots.slots - prediction)
            slots = _tie(self.corrector(prediction, features), absent)
            prediction, memory = self.predictor(slots, memory)
            prediction = _tie(prediction, absent)
            corrected.append(slots)
            predicted.append(prediction)
        return Tracks(torch.stack(corrected, dim=1), torch.stack(predicted, dim=1), State(prediction, memory, absent))

    def _check_video(self, video: Tensor) -> None:
        size = self.config.size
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

    def _start(self, video: Tensor, boxes: Tensor | None, state: State | None) -> State:
        if state is None:
            slots, absent = self.initial_slots(video, boxes)
            state = State(slots, RingMemory(self.predictor.capacity), absent)
        elif boxes is not None:
            raise ValueError("boxes start a clip and state continues one; give only one of them")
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
