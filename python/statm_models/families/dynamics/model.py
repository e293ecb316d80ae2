"""A dynamics model, with the frozen decoder that turns its predictions into frames."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from statm_kernels import BroadcastDecoder, STATMDynamics
from statm_kernels.toolkit import expect_positive, expect_shape
from statm_models.families.dynamics.config import DynamicsConfig
from statm_models.storage.digests import weights_digest
from statm_models.tracking.slotformer import SlotFormer


class Dynamics(nn.Module):
    """Clips are slots [B, T, N, D], a step apart."""

    def __init__(self, config: DynamicsConfig) -> None:
        super().__init__()
        self.config, kind = config, STATMDynamics if config.kind == "statm" else SlotFormer
        sizes = config.slot_dim, config.dim, config.heads, config.mlp_dim, config.layers, config.capacity
        self.predictor = kind(*sizes, config.dropout, config.ages)
        self.decoder: Any = None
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
        if self.decoder is None:
            raise ValueError("this model has no decoder: its slots did not come from a CLEVRER extractor")
        masks, image = self.decoder(slots)
        return masks, image / 2 + 0.5

    def losses(self, clip: Tensor, video: Tensor | None = None) -> dict[str, Tensor]:
        """Mean squared errors of a rollout after the burn-in. `video` holds the frames to predict, in [0, 1]."""
        given, true = clip[:, : self.config.capacity], clip[:, self.config.capacity :]
        predicted = self.rollout(given, true.shape[1])
        losses = {"slots": functional.mse_loss(predicted.float(), true)}
        if video is not None:
            losses["image"] = self.decoder.squared_error(predicted, 2 * video - 1)[0] / video.numel()
        return losses

    def extension(self, observed: Tensor, frames: int) -> Tensor:
        """The slots of the frames after `observed`, which holds every frame: a rollout for each phase of the stride."""
        expect_shape("observed", observed, "BTND", [None] * 4)
        expect_positive(frames=frames)
        stride = self.config.stride
        steps = min(observed.shape[1] // stride, self.config.capacity)
        phases = observed[:, observed.shape[1] - steps * stride :].unflatten(1, (steps, stride)).transpose(1, 2)
        predicted = self.rollout(phases.flatten(0, 1), -(-frames // stride))
        return predicted.unflatten(0, (-1, stride)).transpose(1, 2).flatten(1, 2)[:, :frames]

    def expect_slots_of(self, extractor: nn.Module, source: object) -> None:
        if self.config.extractor not in (None, weights_digest(extractor)):
            raise ValueError(f"{source}: is of another extractor than the one whose slots this model was trained on")
