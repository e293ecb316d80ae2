"""SlotFormer (Wu et al., 2023): a transformer over all slots of the last few frames."""

import torch
from torch import Tensor, nn

from statm_kernels.toolkit import age_codes, expect_clip, expect_positive, expect_shape
from statm_models.tracking.transformer import EncoderLayer


def encoder_stack(dim: int, heads: int, mlp_dim: int, layers: int, dropout: float) -> nn.TransformerEncoder:
    """Pre-norm layers that start as copies of one another, with no norm after the last."""
    layer = EncoderLayer(dim, heads, mlp_dim, dropout)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


class SlotFormer(nn.Module):
    """It takes the arguments of `STATMDynamics`, and is called alike. Its memory is the last frames' slots."""

    def __init__(
        self,
        slot_dim: int,
        dim: int,
        heads: int,
        mlp_dim: int,
        layers: int,
        capacity: int,
        dropout: float,
        ages: bool = True,
    ) -> None:
        super().__init__()
        self.slot_dim = slot_dim
        self.capacity = capacity
        self.ages = ages
        self.in_proj = nn.Linear(slot_dim, dim)
        self.out_proj = nn.Linear(dim, slot_dim)
        self.transformer_encoder = encoder_stack(dim, heads, mlp_dim, layers, dropout)

    def forward(self, slots: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The next frame's slots [B, N, D], and the new memory [B, up to capacity, N, D]."""
        expect_shape("slots", slots, "BND", (None, None, self.slot_dim))
        past = slots[:, None] if memory is None else torch.cat([memory, slots[:, None]], dim=1)[:, -self.capacity :]
        x = self.in_proj(past)
        if self.ages:
            x = x + age_codes(past.shape[1], x.shape[3], x).flip(0)[:, None]
        tokens = self.transformer_encoder(x.flatten(1, 2))
        last_frame = tokens[:, -slots.shape[1] :]
        return self.out_proj(last_frame), past

    def rollout(self, clip: Tensor, steps: int) -> Tensor:
        """The slots of the `steps` frames after `clip` [B, T, N, D], as [B, steps, N, D]."""
        expect_positive(steps=steps)
        expect_clip(clip, self.slot_dim)
        future = [clip[:, -1]]
        memory = clip[:, :-1]
        for _ in range(steps):
            predicted, memory = self(future[-1], memory)
            future.append(predicted)
        return torch.stack(future[1:], dim=1)
