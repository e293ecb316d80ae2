"""The video model: SAVi (Kipf et al., 2022) with STATM as its predictor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels import STATM, BroadcastDecoder, RingMemory, SlotAttention
from statm_models.savi.config import TARGET_CHANNELS, SAViConfig
from statm_models.savi.encoder import Encoder
from statm_models.savi.initial_slots import LearnedSlots, initial_slots
from statm_models.savi.pixel_decoder import PixelDecoder

# Bicubic resizing leaves [0, 1] a little; 0 to 255, or a normalised video, leaves it by far.
_OVERSHOOT = 0.5
# Encoded at once in inference.
_ENCODED_PIXELS = {"cpu": 7 << 14, "other": 1 << 20}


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
        # Their channels, in alphabetical order, as the published weights number them.
        self.targets = {name: TARGET_CHANNELS[name] for name in sorted(config.targets)}
        sizes = config.dim, config.size, sum(self.targets.values()), config.decoder_dim
        self.decoder = (
            BroadcastDecoder(*sizes, config.decoder_strides) if config.decoder == "conv" else PixelDecoder(*sizes)
        )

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
        masks, image = self.decoder(tracks.slots, tracks.state.absent[:, None])
        return Output(tracks.slots, tracks.predicted, masks, self._by_target(image, 2), tracks.state)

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
        for features in self._features(video):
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

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decoder.masks(tracks.slots, tracks.state.absent[:, None])

    def labels(self, tracks: Tracks) -> Tensor:
        """Each pixel's slot, [B, T, size, size]."""
        return self.decoder.labels(tracks.slots, tracks.state.absent[:, None])

    def loss(
        self, tracks: Tracks, targets: Mapping[str, Tensor], counted: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The paper's loss, in a fraction of the memory that `forward` needs; and each target's part, with no gradient.

        It is the squared error summed over pixels and the frames `counted`, bool [B, T], and averaged over clips.
        """
        if targets.keys() != self.targets.keys():
            raise ValueError(f"targets must be {', '.join(self.targets)}, got {', '.join(targets)}")
        images, clips = [targets[name] for name in self.targets], len(tracks.slots)
        target = images[0] if len(images) == 1 else torch.cat(images, dim=2)
        total, by_channel = self.decoder.squared_error(tracks.slots, target, tracks.state.absent[:, None], counted)
        return total / clips, {name: part.sum() / clips for name, part in self._by_target(by_channel, 0).items()}

    def _by_target(self, channels: Tensor, axis: int) -> dict[str, Tensor]:
        return dict(zip(self.targets, channels.split(list(self.targets.values()), dim=axis), strict=True))

    def _features(self, video: Tensor) -> Iterator[Tensor]:
        """Frame by frame. Without gradients, only a few frames' activations exist at a time."""
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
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
