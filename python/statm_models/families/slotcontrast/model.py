"""The SlotContrast model, with its own predictor, ours or none.

Shapes: B clips, T frames, N slots, D slot size, P patches, F feature width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import STATM, MLPDecoder, SlotAttention
from statm_kernels.toolkit import Linear, ReLUSequential, expect_shape
from statm_models.backbone.frozen import Backbone
from statm_models.families.slotcontrast.config import SlotContrastConfig
from statm_models.families.slotcontrast.contrast import contrast_loss
from statm_models.families.slotcontrast.predictors import NoPredictor, SlotTransformer
from statm_models.tracking.plain_encoder import init_torch_defaults
from statm_models.tracking.tracker import State, Tracker, Tracks
from statm_models.tracking.unconditioned import LearnedSlots


class BackboneEncoder(nn.Module):
    """The frozen backbone, and a trained MLP from its features to the slots' size."""

    def __init__(self, config: SlotContrastConfig) -> None:
        super().__init__()
        self.backbone = Backbone(config.backbone)
        self.side, _ = self.backbone.grid(config.size, config.size)
        width = self.backbone.dim
        hidden = config.projection_dim or 2 * width
        self.projection = ReLUSequential(
            nn.LayerNorm(width), Linear(width, hidden), Linear(hidden, config.dim), relu_after=[1]
        )

    def forward(self, video: Tensor, *, encoded: bool = False) -> Tensor:
        """From [B, T, 3, size, size] to [B, T, P, D]. An `encoded` video is the backbone's features already."""
        return self.projection(video if encoded else self.backbone(video))


class SlotContrast(Tracker[SlotContrastConfig]):
    """Slots that reconstruct a frozen ViT's features. Its one target is "features", [B, T, F, rows, columns]."""

    encoder: BackboneEncoder
    initial_slots: LearnedSlots
    resize_mode = "bicubic"

    def __init__(self, config: SlotContrastConfig) -> None:
        super().__init__(config)
        dim = config.dim
        mlp_dim = config.mlp_dim or 4 * dim
        self.initial_slots = LearnedSlots(config.slots, dim)
        self.encoder = BackboneEncoder(config)
        self.corrector = SlotAttention(
            dim,
            dim,
            config.iterations,
            mlp_dim=mlp_dim,
            epsilon_on="weights",
            gate_biases=True,
            norm_eps=1e-5,
            gru_state="normed",
        )
        self.decoder = MLPDecoder(dim, self.encoder.side**2, self.encoder.backbone.dim, config.decoder_dims)
        self._initialize_as_published()
        # Last, so that a seed gives every other part the same weights whatever the predictor.
        if config.predictor == "statm":
            self.predictor = STATM(dim, config.heads, qkv_dim=dim, mlp_dim=mlp_dim, capacity=config.capacity)
        elif config.predictor == "transformer":
            self.predictor = SlotTransformer(dim, config.heads, mlp_dim, config.capacity)
        else:
            self.predictor = NoPredictor(config.capacity)

    @torch.no_grad()
    def _initialize_as_published(self) -> None:
        self.initial_slots.slots.mul_(self._config.dim**-0.5)
        init_torch_defaults(self.corrector)
        assert self.corrector.gru.state_bias is not None
        assert self.corrector.mlp is not None
        bound = self._config.dim**-0.5
        self.corrector.gru.state_bias.uniform_(-bound, bound)
        for layer in (*self.encoder.projection, *self.corrector.mlp.children()):
            if isinstance(layer, nn.Linear):
                layer.bias.zero_()

    def decode(self, tracks: Tracks) -> tuple[Tensor, dict[str, Tensor]]:
        masks, features = self.decoder(tracks.slots)
        return self._enlarged(self._on_grid(masks)), {"features": self._on_grid(features.mT)}

    def native_masks(self, tracks: Tracks) -> Tensor:
        return self._on_grid(self.decoder.masks(tracks.slots))

    def masks(self, tracks: Tracks) -> Tensor:
        return self._enlarged(self.native_masks(tracks))

    def labels(self, tracks: Tracks) -> Tensor:
        # Frame by frame, since a batch of enlarged masks takes gigabytes.
        frames = self.native_masks(tracks).split(1, dim=1)
        return torch.cat([self._enlarged(masks).max(dim=2).indices for masks in frames], dim=1)

    def track_features(self, features: Tensor, *, state: State | None = None, return_attention: bool = False) -> Tracks:
        """As `track`, from what `encoder.backbone` gave for the video, [B, T, P, F]."""
        expect_shape("features", features, "BTPF", (None, None, self.encoder.side**2, self.encoder.backbone.dim))
        start = self._initial_state(features, None, None, state)
        frames = self.encoder(features, encoded=True).unbind(1)
        return self._follow(frames, start, state is None, return_attention, noise=None)

    def feature_loss(self, slots: Tensor, features: Tensor, counted: Tensor | None = None) -> Tensor:
        """The mean squared error with which slots [B, T, N, D] reconstruct the features."""
        error, _ = self.decoder.squared_error(slots, features, counted=counted)
        return error / features.numel()

    def losses(
        self, video: Tensor, counted: Tensor | None = None, temperature: float = 0.1, *, check_range: bool = True
    ) -> dict[str, Tensor]:
        """The losses "features" and "contrast". The authors minimise the first plus half the second.

        Args:
            video: [B, T, 3, size, size] in [0, 1].
            counted: bool [B, T]; a frame marked False has no loss.
            temperature: of the contrastive loss.
            check_range: as in `track`.
        """
        self._check_video(video, check_range)
        features = self.encoder.backbone(video)
        slots = self.track_features(features).slots
        return {
            "features": self.feature_loss(slots, features, counted),
            "contrast": contrast_loss(slots, temperature, counted),
        }

    def _corrector_options(self, first_frame: bool) -> dict[str, int]:
        return {"iterations": self._config.first_iterations} if first_frame else {}

    def _on_grid(self, per_patch: Tensor) -> Tensor:
        return per_patch.unflatten(-1, (self.encoder.side, self.encoder.side))

    def _enlarged(self, masks: Tensor) -> Tensor:
        """From [B, T, N, rows, columns] to [B, T, N, size, size]."""
        enlarged = functional.interpolate(masks.flatten(0, 1), self._config.size, mode="bilinear")
        return enlarged.unflatten(0, masks.shape[:2])
