"""The loop over frames: slot attention corrects the slots, and a predictor carries them to the next frame."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels import STATM, RingMemory, SlotAttention

# Bicubic resizing leaves [0, 1] a little; 0 to 255, or a normalised video, leaves it by far.
_OVERSHOOT = 0.5
# Encoded at once in inference.
_ENCODED_PIXELS = {"cpu": 7 << 14, "other": 1 << 20}


class State(NamedTuple):
    """All that crosses from one chunk of a video to the next. No call changes it, so it can be used again."""

    predicted: Tensor  # [B, N, D], for the next frame
    memory: Any  # the predictor's: None, a tensor, a ring or a tuple of rings
    absent: Tensor  # bool [B, N]: the slots that are copies of the background's

    def detach(self) -> "State":
        """The same state, cut off from autograd, as for truncated backpropagation."""
        return State(self.predicted.detach(), _detached(self.memory), self.absent)


def _detached(memory: Any) -> Any:
    if isinstance(memory, RingMemory):
        # Rebuilt from its tensors, so that a stream from inference becomes a value that training can continue.
        return RingMemory.from_tensors(*memory.detach().tensors(), unlimited=memory.capacity is None)
    return tuple(map(_detached, memory)) if isinstance(memory, tuple) else None if memory is None else memory.detach()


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


class Tracker(nn.Module):
    """A subclass sets the four parts, and says how masks come from slots."""

    initial_slots: Any  # from the video, boxes and masks to slots and which of them are absent
    encoder: Any  # from [B, T, 3, size, size] to [B, T, side * side, C]
    corrector: SlotAttention
    predictor: Any  # called as `STATM` is
    # Whether masks are the corrector's attention, which `track` then always returns.
    masks_attend = False

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config

    @property
    def config(self) -> Any:
        return replace(self._config, capacity=self.predictor.capacity)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        """The `masks` and `targets` of `Output`."""
        raise NotImplementedError

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decode(tracks)[0]

    def labels(self, tracks: Tracks) -> Tensor:
        """Each pixel's slot, [B, T, size, size]."""
        return self.masks(tracks).max(dim=2).indices

    def _guess(self, predicted: Tensor, noise: Tensor | None) -> Tensor:
        """What slot attention starts from."""
        return predicted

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
        noise: Tensor | None = None,
    ) -> Tracks:
        """`forward` without the decoder, which is most of its cost.

        A model that samples its slots at every frame takes `noise`, [B, T, N, D], in place of its own draws.
        """
        self._check_video(video)
        prediction, memory, absent = self._start(video, boxes, masks, state)
        corrected, predicted, attention, attends = [], [], [], return_attention or self.masks_attend
        for frame, features in enumerate(self._features(video)):
            slots = self.corrector(
                self._guess(prediction, None if noise is None else noise[:, frame]), features, attends
            )
            if attends:
                slots, shares = slots
                attention.append(_tie(shares, absent).unflatten(2, (self.encoder.side, -1)))
            slots = _tie(slots, absent)
            prediction, memory = self.predictor(slots, memory)
            prediction = _tie(prediction, absent)
            corrected.append(slots)
            predicted.append(prediction)
        state, maps = State(prediction, memory, absent), torch.stack(attention, dim=1) if attends else None
        return Tracks(torch.stack(corrected, dim=1), torch.stack(predicted, dim=1), state, maps)

    def _features(self, video: Tensor) -> Iterator[Tensor]:
        """Frame by frame. Without gradients, only a few frames' activations exist at a time."""
        # A layer that updates buffers in training, as a batch norm does, has to see all frames in one call.
        keeps_statistics = self.encoder.training and next(self.encoder.buffers(), None) is not None
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or keeps_statistics:
            yield from self.encoder(video).unbind(1)
            return
        frames = max(_ENCODED_PIXELS["cpu" if video.is_cpu else "other"] // self._config.size**2, 1)
        for some in video.split(max(frames // len(video), 1), dim=1):
            parts = [self.encoder(clips) for clips in some.split(frames)]
            yield from (parts[0] if len(parts) == 1 else torch.cat(parts)).unbind(1)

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
            state = State(
                slots, RingMemory(self.predictor.capacity) if isinstance(self.predictor, STATM) else None, absent
            )
        elif boxes is not None or masks is not None:
            raise ValueError("boxes or masks start a clip and state continues one; give only one of them")
        elif not isinstance(state, State):
            raise TypeError(f"state must be the .state of an earlier output, got {type(state).__name__}")
        elif len(state.predicted) != len(video):
            raise ValueError(f"state is of {len(state.predicted)} clips, but video has {len(video)}")
        if not isinstance(state.memory, RingMemory):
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
