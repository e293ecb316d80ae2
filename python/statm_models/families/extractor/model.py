"""An unconditioned SAVi that samples the slots that it starts each frame from."""

import math

import torch
from torch import Tensor, nn

from statm_kernels import STATM, BroadcastDecoder
from statm_models.families.extractor.config import ExtractorConfig
from statm_models.tracking.plain_encoder import PlainEncoder, init_torch_defaults, plain_corrector
from statm_models.tracking.tracker import Tracker, Tracks
from statm_models.tracking.unconditioned import LearnedSlots


class SlotMLP(nn.Module):
    """A predictor that takes each slot alone, which keeps two from sharing an object. It has no memory."""

    def __init__(self, dim: int, capacity: int | None) -> None:
        super().__init__()
        self.capacity = capacity  # only so that it can be read and set as a block's
        self.norm = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim))

    def forward(self, slots: Tensor, memory: None = None) -> tuple[Tensor, None]:
        normed = self.norm(slots)
        return normed + self.mlp(normed), None


class Extractor(Tracker[ExtractorConfig]):
    """SlotFormer's SAVi for CLEVRER. Inside it, and for its decoder, pixels run from -1 to 1."""

    encoder: PlainEncoder

    def __init__(self, config: ExtractorConfig) -> None:
        super().__init__(config)
        dim = config.dim
        features = config.feature_dim
        self.initial_slots = LearnedSlots(config.slots, dim)
        self.sampler = nn.Linear(dim, 2 * dim)  # a mean and a log variance
        self.encoder = PlainEncoder(
            config.size,
            stride=1,
            hidden=config.cnn_dim,
            channels=config.cnn_dim,
            dim=features,
            style="torch",
            signed=True,
        )
        self.corrector = plain_corrector(
            dim, features, config.iterations, config.slot_mlp_dim, epsilon=1e-6, mlp_on_last=True
        )
        if config.predictor == "statm":
            self.predictor = STATM(dim, config.heads, qkv_dim=dim, mlp_dim=2 * dim, capacity=config.capacity)
        else:
            self.predictor = SlotMLP(dim, config.capacity)
        self.decoder = BroadcastDecoder(dim, config.size, 3, config.decoder_dim, config.decoder_strides, "torch")
        init_torch_defaults(self.encoder, self.corrector, self.decoder)

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        masks, image = self.decoder(tracks.slots)
        return masks, {"rgb": image / 2 + 0.5}

    def masks(self, tracks: Tracks) -> Tensor:
        return self.decoder.masks(tracks.slots)

    def losses(
        self, video: Tensor, counted: Tensor | None = None, noise: Tensor | None = None, *, check_range: bool = True
    ) -> dict[str, Tensor]:
        """The image's mean squared error; and the variances' KL divergence from the prior's, summed over channels.

        Args:
            video: [B, T, 3, size, size] in [0, 1].
            counted: bool [B, T]; a frame marked False has no image loss.
            noise: [B, T, N, D], in place of the model's own draws.
            check_range: as in `track`.
        """
        tracks = self.track(video, noise=noise, check_range=check_range)
        first, _ = self.initial_slots(video, None)
        predicted = torch.cat([first[:, None], tracks.predicted[:, :-1]], dim=1)
        _, log_variance = self.sampler(predicted).chunk(2, dim=3)
        log_variance = log_variance.float()
        prior_variance = self._config.prior_variance
        per_channel = math.log(prior_variance) - log_variance + log_variance.exp() / prior_variance - 1
        divergence = per_channel.sum(dim=3).mean() / 2
        error, _ = self.decoder.squared_error(tracks.slots, 2 * video - 1, counted=counted)
        return {"image": error / video.numel(), "kl": divergence}

    def _corrector_input(self, predicted: Tensor, noise: Tensor | None) -> Tensor:
        mean, log_variance = self.sampler(predicted).chunk(2, dim=2)
        if noise is None:
            noise = torch.randn_like(mean)
        return mean + (log_variance / 2).exp() * noise
