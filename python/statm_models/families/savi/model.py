"""The video model: SAVi (Kipf et al., 2022) with STATM as its predictor."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from statm_kernels import STATM, BroadcastDecoder, SlotAttention, STATMDynamics
from statm_models.families.savi.config import TARGET_CHANNELS, SAViConfig
from statm_models.families.savi.encoder import Encoder
from statm_models.families.savi.initial_slots import initial_slots
from statm_models.families.savi.pixel_decoder import PixelDecoder
from statm_models.families.savi.recolor import emphasize_hue
from statm_models.tracking.slotformer import SlotFormer
from statm_models.tracking.tracker import Tracker, Tracks


def _predictor(config: SAViConfig) -> STATM | STATMDynamics | SlotFormer:
    if config.predictor == "block":
        return STATM(
            dim=config.dim,
            heads=config.heads,
            qkv_dim=config.qkv_dim,
            mlp_dim=config.mlp_dim,
            capacity=config.capacity,
            fusion=config.fusion,
            temporal=config.temporal,
            norm=config.norm,
            residual=config.residual,
        )
    # SlotFormer's proportions: for slots of 128, a width of 256, 8 heads, an MLP of 1024, and 6 frames.
    dynamics = SlotFormer if config.predictor == "slotformer" else STATMDynamics
    return dynamics(
        slot_dim=config.dim,
        dim=2 * config.qkv_dim,
        heads=2 * config.heads,
        mlp_dim=4 * config.mlp_dim,
        layers=4,
        capacity=config.capacity or 6,
        dropout=0.0,
    )


class SAVi(Tracker[SAViConfig]):
    """For each frame, slot attention corrects the slots and STATM predicts the next; a decoder gives their masks."""

    encoder: Encoder
    decoder: BroadcastDecoder | PixelDecoder

    def __init__(self, config: SAViConfig) -> None:
        super().__init__(config)
        self.initial_slots = initial_slots(config)
        self.encoder = Encoder(config)
        self.corrector = SlotAttention(config.dim, self.encoder.channels, config.iterations, config.corrector_qkv_dim)
        self.predictor = _predictor(config)
        # Their channels, in alphabetical order, as the published weights number them.
        self.targets = {name: TARGET_CHANNELS[name] for name in sorted(config.targets)}
        channels = sum(self.targets.values())
        if config.decoder == "conv":
            self.decoder = BroadcastDecoder(
                config.dim, config.size, channels, config.decoder_dim, config.decoder_strides
            )
        else:
            self.decoder = PixelDecoder(config.dim, config.size, channels, config.decoder_dim)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        masks, image = self.decoder(tracks.slots, tracks.state.absent[:, None])
        return masks, self._by_target(image, axis=2)

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decoder.masks(tracks.slots, tracks.state.absent[:, None])

    def labels(self, tracks: Tracks) -> Tensor:
        return self.decoder.labels(tracks.slots, tracks.state.absent[:, None])

    def loss(
        self,
        tracks: Tracks,
        targets: Mapping[str, Tensor],
        counted: Tensor | None = None,
        *,
        absent: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The paper's loss, in a fraction of the memory that `forward` needs; and each target's part, with no gradient.

        It is the squared error summed over pixels and frames, and averaged over clips.

        Args:
            tracks: from `track`.
            targets: by name, each [B, T, channels, size, size].
            counted: bool [B, T]; False leaves a frame out.
            absent: a copy of `tracks.state.absent` on the host, which spares a GPU the sync that reads it.
        """
        if targets.keys() != self.targets.keys():
            raise ValueError(f"targets must be {', '.join(self.targets)}, got {', '.join(targets)}")
        target = self.packed_targets(targets)
        clips = len(tracks.slots)
        absent = tracks.state.absent if absent is None else absent
        total, by_channel = self.decoder.squared_error(tracks.slots, target, absent[:, None], counted)
        parts = {name: part.sum() / clips for name, part in self._by_target(by_channel, axis=0).items()}
        return total / clips, parts

    def packed_targets(self, targets: Mapping[str, Tensor]) -> Tensor:
        """What the decoder should give for those targets, each [B, T, channels, size, size], as one tensor."""
        images = [self._recolored(targets[name]) if name == "rgb" else targets[name] for name in self.targets]
        return images[0] if len(images) == 1 else torch.cat(images, dim=2)

    def _recolored(self, video: Tensor) -> Tensor:
        return emphasize_hue(video) if self._config.emphasize_hue else video

    def _features(self, video: Tensor) -> Iterator[Tensor]:
        return super()._features(self._recolored(video))

    def _by_target(self, channels: Tensor, axis: int) -> dict[str, Tensor]:
        return dict(zip(self.targets, channels.split(list(self.targets.values()), dim=axis), strict=True))

    def _corrector_input(self, predicted: Tensor, noise: Tensor | None) -> Tensor:
        anchor = self._config.anchor
        if not anchor:
            return predicted
        # The module is called, so that a pruned or hooked one takes effect. It reads only the batch size.
        learned, _ = self.initial_slots(predicted, None, None)
        return predicted + anchor * (learned - predicted)
