"""The loop over frames: slot attention corrects the slots, and a predictor carries them to the next frame."""

from collections.abc import Iterable, Iterator
from dataclasses import Field, replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from statm_kernels import STATM, RingMemory, SlotAttention
from statm_models.data.clip import ResizeMode

# Bicubic resizing leaves [0, 1] a little; 0 to 255, or a normalised video, leaves it by far.
_OVERSHOOT = 0.5
# Inference encodes at most so many pixels in one call.
_ENCODED_PIXELS_CPU = 7 << 14
_ENCODED_PIXELS_GPU = 1 << 20

# What a predictor remembers: nothing, the last frames' slots, a ring, or a ring for each of its blocks.
Memory: TypeAlias = Tensor | RingMemory | tuple["Memory", ...] | None


class TrackerConfig(Protocol):
    """What shared code reads of a family's config, which is a frozen dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def size(self) -> int:
        """The side of a frame, in pixels."""

    @property
    def first_slots(self) -> str:
        """Where the first frame's slots come from, such as "boxes" or "learned"."""

    @property
    def conditioned(self) -> bool:
        """Whether the model is conditioned on the first frame's boxes or masks."""

    @property
    def iterations(self) -> int:
        """Of slot attention, on each frame."""

    @property
    def capacity(self) -> int | None:
        """How many frames the predictor remembers. None is all."""


ConfigT = TypeVar("ConfigT", bound=TrackerConfig, covariant=True)


class InitialSlots(NamedTuple):
    """The slots that a clip starts from."""

    slots: Tensor  # [B, N, D]
    absent: Tensor  # bool [B, N]: the slots that stand for no object


class SlotInitializer(Protocol):
    """A module that makes the first slots from the arguments of `Tracker.forward`."""

    def __call__(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None = None) -> InitialSlots: ...


class FrameEncoder(Protocol):
    """A module from a video [B, T, 3, size, size] to features [B, T, side * side, C]."""

    side: int
    training: bool

    def __call__(self, video: Tensor) -> Tensor: ...

    def buffers(self) -> Iterator[Tensor]:
        """As `nn.Module.buffers`."""


class SlotPredictor(Protocol):
    """A module from a frame's slots [B, N, D] and its memory to the next frame's, as `STATM` is."""

    @property
    def capacity(self) -> int | None:
        """How many frames it remembers. None is all."""

    def __call__(self, slots: Tensor, memory: Memory) -> tuple[Tensor, Memory]: ...


class State(NamedTuple):
    """All that crosses from one chunk of a video to the next. No call changes it, so it can be used again."""

    predicted: Tensor  # [B, N, D], for the next frame
    memory: Memory  # the predictor's
    absent: Tensor  # bool [B, N]: the slots that are copies of the background's

    def detach(self) -> "State":
        """The same state, cut off from autograd, as for truncated backpropagation."""
        return State(self.predicted.detach(), _detach_memory(self.memory), self.absent)


def _detach_memory(memory: Memory) -> Memory:
    if isinstance(memory, RingMemory):
        # Rebuilt from its tensors, so that a stream from inference becomes a value that training can continue.
        return RingMemory.from_tensors(*memory.detach().tensors(), unlimited=memory.capacity is None)
    if isinstance(memory, tuple):
        return tuple(_detach_memory(part) for part in memory)
    return None if memory is None else memory.detach()


class Tracks(NamedTuple):
    """What `Tracker.track` returns: the slots of every frame, not yet decoded."""

    slots: Tensor  # [B, T, N, D], corrected by each frame
    predicted: Tensor  # [B, T, N, D], for the frame after each
    state: State
    attention: Tensor | None  # [B, T, N, rows, columns], the corrector's last softmax over slots


class Output(NamedTuple):
    """What a tracker returns: the slots of every frame, and what they decode to."""

    slots: Tensor  # [B, T, N, D], corrected by each frame
    predicted: Tensor  # [B, T, N, D], for the frame after each
    masks: Tensor  # [B, T, N, size, size], a softmax over slots
    targets: dict[str, Tensor]  # each [B, T, channels, size, size]
    state: State


class Tracker(nn.Module, Generic[ConfigT]):
    """A model that turns a video into slots. A subclass sets the four parts, and implements `decode`."""

    initial_slots: SlotInitializer
    encoder: FrameEncoder
    corrector: SlotAttention
    predictor: SlotPredictor
    # Whether masks are the corrector's attention, which `track` then always returns.
    masks_are_attention = False
    # How frames are brought to the model's size. "bicubic" is never antialiased, as in SlotContrast.
    resize_mode: ResizeMode = "bilinear"

    def __init__(self, config: ConfigT) -> None:
        super().__init__()
        self._config = config

    @property
    def config(self) -> ConfigT:
        """The config that would build this model, with the predictor's capacity as it is now."""
        return replace(self._config, capacity=getattr(self.predictor, "capacity", self._config.capacity))

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        """The `masks` and `targets` of `Output`."""
        raise NotImplementedError

    def masks(self, tracks: Tracks) -> Tensor:
        """Each slot's share of each pixel, [B, T, N, size, size]."""
        masks, _ = self.decode(tracks)
        return masks

    def native_masks(self, tracks: Tracks) -> Tensor:
        """The masks on the grid where they are computed, [B, T, N, rows, columns], to be enlarged to any size."""
        return self.masks(tracks)

    def labels(self, tracks: Tracks) -> Tensor:
        """Each pixel's slot, [B, T, size, size]."""
        return self.masks(tracks).max(dim=2).indices

    def _corrector_input(self, predicted: Tensor, noise: Tensor | None) -> Tensor:
        """The slots [B, N, D] that slot attention starts from. A subclass may perturb the prediction here."""
        return predicted

    def _corrector_options(self, first_frame: bool) -> dict[str, int]:
        """More keywords for slot attention, such as the `iterations` of a clip's first frame."""
        return {}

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
        decoded_masks, targets = self.decode(tracks)
        return Output(tracks.slots, tracks.predicted, decoded_masks, targets, tracks.state)

    def track(
        self,
        video: Tensor,
        boxes: Tensor | None = None,
        *,
        masks: Tensor | None = None,
        state: State | None = None,
        return_attention: bool = False,
        noise: Tensor | None = None,
        check_range: bool = True,
    ) -> Tracks:
        """`forward` without the decoder, which is most of its cost.

        Args:
            return_attention: whether the tracks hold the corrector's attention.
            noise: [B, T, N, D]. A model that samples its slots at every frame uses it in place of its own draws.
            check_range: False spares a GPU the sync that checks the pixels, for a video that was checked on the host.
        """
        self._check_video(video, check_range)
        start = self._initial_state(video, boxes, masks, state)
        return self._follow(self._features(video), start, state is None, return_attention, noise)

    def _follow(
        self, frames: Iterable[Tensor], start: State, starts_clip: bool, return_attention: bool, noise: Tensor | None
    ) -> Tracks:
        """The loop of `track`, over each frame's features, [B, side * side, C]."""
        prediction, memory, absent = start
        return_attention = return_attention or self.masks_are_attention
        corrected = []
        predicted = []
        attention = []
        for frame, features in enumerate(frames):
            frame_noise = None if noise is None else noise[:, frame]
            options = self._corrector_options(first_frame=starts_clip and frame == 0)
            slots = self.corrector(
                self._corrector_input(prediction, frame_noise), features, return_attention, **options
            )
            if return_attention:
                slots, weights = slots
                attention.append(_copy_background(weights, absent).unflatten(2, (self.encoder.side, -1)))
            slots = _copy_background(slots, absent)
            prediction, memory = self.predictor(slots, memory)
            prediction = _copy_background(prediction, absent)
            corrected.append(slots)
            predicted.append(prediction)
        return Tracks(
            attention=torch.stack(attention, dim=1) if return_attention else None,
            slots=torch.stack(corrected, dim=1),
            predicted=torch.stack(predicted, dim=1),
            state=State(prediction, memory, absent),
        )

    def _features(self, video: Tensor) -> Iterator[Tensor]:
        """Each frame's features, [B, side * side, C]. Without gradients, only a few frames are encoded at a time."""
        # A layer that updates buffers in training, as a batch norm does, has to see all frames in one call.
        updates_buffers = self.encoder.training and next(self.encoder.buffers(), None) is not None
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or updates_buffers:
            yield from self.encoder(video).unbind(1)
            return
        max_pixels = _ENCODED_PIXELS_CPU if video.is_cpu else _ENCODED_PIXELS_GPU
        max_images = max(max_pixels // self._config.size**2, 1)
        frames_per_chunk = max(max_images // len(video), 1)
        for chunk in video.split(frames_per_chunk, dim=1):
            # One frame of every clip may already be too much, so the batch is split too.
            parts = [self.encoder(clips) for clips in chunk.split(max_images)]
            features = parts[0] if len(parts) == 1 else torch.cat(parts)
            yield from features.unbind(1)

    def _check_video(self, video: Tensor, check_range: bool) -> None:
        size = self._config.size
        if video.shape[2:] != (3, size, size):
            raise ValueError(f"video must have shape [B, T, 3, {size}, {size}], got {list(video.shape)}")
        if video.numel() == 0:
            raise ValueError(f"video must have at least one clip and one frame, got {list(video.shape)}")
        if not video.is_floating_point():
            raise TypeError(f"video must be floating-point in [0, 1], got {video.dtype}; divide it by 255")
        if check_range and not torch.compiler.is_compiling():
            expect_pixel_range(video)

    def _initial_state(self, video: Tensor, boxes: Tensor | None, masks: Tensor | None, state: State | None) -> State:
        if state is None:
            slots, absent = self.initial_slots(video, boxes, masks)
            memory = RingMemory(self.predictor.capacity) if isinstance(self.predictor, STATM) else None
            state = State(slots, memory, absent)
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


def expect_pixel_range(video: Tensor) -> None:
    """Raise unless the pixels lie in [0, 1], give or take what resizing adds."""
    low, high = torch.stack(video.detach().aminmax()).tolist()
    if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise ValueError(f"video must lie in [0, 1], with no other normalisation; it spans {low:g} to {high:g}")


def _copy_background(per_slot: Tensor, absent: Tensor) -> Tensor:
    """Copy slot 0 of [B, N, ...] over the absent slots.

    They are equal in exact arithmetic, but a matmul may round its rows differently, and an argmax would then scatter
    the background over their labels.
    """
    trailing_axes = [1] * (per_slot.ndim - 2)
    return torch.where(absent.view(*absent.shape, *trailing_axes), per_slot[:, :1], per_slot)
