"""An unconditioned SAVi that samples the slots that it starts each frame from."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels import STATM, BroadcastDecoder
from statm_models.families.extractor.config import ExtractorConfig
from statm_models.tracking.plain_encoder import PlainEncoder, plain_corrector, start_as_torch_does
from statm_models.tracking.tracker import Tracker, Tracks
from statm_models.tracking.unhinted import LearnedSlots


class SlotMLP(nn.Module):
    """Slots do not meet here, which keeps two from sharing an object."""

    def __init__(self, dim: int, capacity: int | None) -> None:
        super().__init__()
        self.capacity = capacity  # only so that it can be read and set as a block's
        self.norm, self.mlp = (
            nn.LayerNorm(dim),
            nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)),
        )

    def forward(self, slots: Tensor, memory: None = None) -> tuple[Tensor, None]:
        normed = self.norm(slots)
        return normed + self.mlp(normed), None


class Extractor(Tracker[ExtractorConfig]):
    """Inside it, and for its decoder, pixels run from -1 to 1."""

    def __init__(self, config: ExtractorConfig) -> None:
        super().__init__(config)
        dim, features = config.dim, config.feature_dim
        self.initial_slots, self.sampler = LearnedSlots(config.slots, dim), nn.Linear(dim, 2 * dim)
        self.encoder = PlainEncoder(config.size, 1, config.cnn_dim, config.cnn_dim, features, "torch", signed=True)
        self.corrector = plain_corrector(dim, features, config.iterations, config.slot_mlp_dim, 1e-6, mlp_on_last=True)
        statm = config.predictor == "statm"
        self.predictor = (
            STATM(dim, config.heads, dim, 2 * dim, config.capacity) if statm else SlotMLP(dim, config.capacity)
        )
        self.decoder = BroadcastDecoder(dim, config.size, 3, config.decoder_dim, config.decoder_strides, "torch")
        start_as_torch_does(self.encoder, self.corrector, self.decoder)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        masks, image = self.decoder(tracks.slots)
        return masks, {"rgb": image / 2 + 0.5}

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decoder.masks(tracks.slots)

    def losses(self, video: Tensor, counted: Tensor | None = None, noise: Tensor | None = None) -> dict[str, Tensor]:
        """The image's mean squared error; and the variances' divergence from the prior's, summed over channels."""
        tracks, variance = self.track(video, noise=noise), self._config.prior_variance
        first, _ = self.initial_slots(video, None)
        priors = torch.cat([first[:, None], tracks.predicted[:, :-1]], dim=1)
        log_variance = self.sampler(priors).chunk(2, dim=3)[1].float()
        divergence = (math.log(variance) - log_variance + log_variance.exp() / variance - 1).sum(dim=3).mean() / 2
        error = self.decoder.squared_error(tracks.slots, 2 * video - 1, counted=counted)[0]
        return {"image": error / video.numel(), "kl": divergence}

    def _corrector_input(self, predicted: Tensor, noise: Any) -> Tensor:
        mean, log_variance = self.sampler(predicted).chunk(2, dim=2)
        return mean + (log_variance / 2).exp() * (torch.randn_like(mean) if noise is None else noise)
