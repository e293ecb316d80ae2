"""A dynamics model, with the frozen decoder that turns its predictions into frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import BroadcastDecoder, STATMDynamics
from statm_kernels.toolkit import expect_positive, expect_shape
from statm_models.families.dynamics.config import DynamicsConfig
from statm_models.storage.digests import weights_digest
from statm_models.tracking.slotformer import SlotFormer


class Dynamics(nn.Module):
    """Predicts future slots from a clip of slots [B, T, N, D], whose frames are one step of `config.stride` apart."""

    def __init__(self, config: DynamicsConfig) -> None:
        super().__init__()
        self.config = config
        predictor_class = STATMDynamics if config.kind == "statm" else SlotFormer
        self.predictor = predictor_class(
            slot_dim=config.slot_dim,
            dim=config.dim,
            heads=config.heads,
            mlp_dim=config.mlp_dim,
            layers=config.layers,
            capacity=config.capacity,
            dropout=config.dropout,
            ages=config.ages,
        )
        self.decoder: BroadcastDecoder | None = None
        if config.size is not None:
            self.decoder = BroadcastDecoder(
                config.slot_dim, config.size, 3, config.decoder_dim, config.decoder_strides, "torch"
            )
            self.decoder.requires_grad_(False)

    def rollout(self, clip: Tensor, steps: int) -> Tensor:
        """The slots of the next steps, [B, steps, N, D]."""
        return self.predictor.rollout(clip, steps)

    forward = rollout

    def decode(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Masks [..., N, size, size], and frames [..., 3, size, size], which are near [0, 1] and not clamped."""
        masks, image = self._expect_decoder()(slots)
        return masks, image / 2 + 0.5

    def losses(self, clip: Tensor, video: Tensor | None = None) -> dict[str, Tensor]:
        """Mean squared errors of a rollout, by "slots" and, with a `video`, "image".

        Args:
            clip: [B, capacity + steps, N, D]. The first `config.capacity` steps are the burn-in.
            video: [B, steps, 3, size, size] in [0, 1], the frames to predict.
        """
        burn_in = clip[:, : self.config.capacity]
        true = clip[:, self.config.capacity :]
        predicted = self.rollout(burn_in, true.shape[1])
        dtype = torch.promote_types(true.dtype, torch.float32)
        losses = {"slots": functional.mse_loss(predicted.to(dtype), true.to(dtype))}
        if video is not None:
            error, _ = self._expect_decoder().squared_error(predicted, 2 * video - 1)
            losses["image"] = error / video.numel()
        return losses

    def extension(self, observed: Tensor, frames: int) -> Tensor:
        """The slots of the next `frames` frames, [B, frames, N, D], from those of every frame so far, [B, T, N, D].

        A step skips frames, so each phase of the stride is rolled out alone, and the results are interleaved.
        """
        expect_shape("observed", observed, "BTND", [None] * 4)
        expect_positive(frames=frames)
        stride = self.config.stride
        burn_in = min(observed.shape[1] // stride, self.config.capacity)
        recent = observed[:, observed.shape[1] - burn_in * stride :]
        phases = recent.unflatten(1, (burn_in, stride)).transpose(1, 2)  # [B, stride, burn_in, N, D]
        predicted = self.rollout(phases.flatten(0, 1), -(-frames // stride))
        interleaved = predicted.unflatten(0, (-1, stride)).transpose(1, 2).flatten(1, 2)
        return interleaved[:, :frames]

    def expect_slots_of(self, extractor: nn.Module, source: object) -> None:
        """Raise, naming `source`, if this model was trained on the slots of another extractor."""
        if self.config.extractor not in (None, weights_digest(extractor)):
            raise ValueError(f"{source}: is of another extractor than the one whose slots this model was trained on")

    def _expect_decoder(self) -> BroadcastDecoder:
        if self.decoder is None:
            raise ValueError("this model has no decoder: its slots did not come from a CLEVRER extractor")
        return self.decoder
