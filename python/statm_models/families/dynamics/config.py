"""The settings of a dynamics model, and of its training."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability
from statm_models.training.settings import CosineSettings


@dataclass(frozen=True)
class DynamicsConfig:
    """The sizes are SlotFormer's for CLEVRER. Each field is an override of `create`."""

    kind: str = "statm"  # or "slotformer"
    slot_dim: int = 128
    dim: int = 256
    heads: int = 8
    mlp_dim: int = 1024
    layers: int = 4
    dropout: float = 0.1
    # The steps remembered, which is also the burn-in, and whether their age is coded.
    capacity: int = 6
    ages: bool = True
    # A step is so many of the video's frames.
    stride: int = 2
    # The extractor's decoder, which is kept frozen. Training takes these from the slots; a size of None is no decoder.
    size: int | None = 64
    decoder_dim: int = 64
    decoder_strides: tuple[int, ...] = (2, 2, 2, 1)
    # A digest of the extractor whose slots it was trained on.
    extractor: str | None = None

    def __post_init__(self) -> None:
        expect_choice("kind", self.kind, ("statm", "slotformer"))
        expect_positive(
            slot_dim=self.slot_dim, dim=self.dim, heads=self.heads, mlp_dim=self.mlp_dim, stride=self.stride
        )
        expect_choice("layers", self.layers, range(1, 65))
        expect_choice("capacity", self.capacity, range(1, 1025))
        expect_choice("size", self.size or 1, range(1, 1025))
        expect_probability("dropout", self.dropout)
        if self.dim % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide dim ({self.dim})")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return (
            dict.fromkeys(("decoder_dim", "decoder_strides"), "the model has no decoder") if self.size is None else {}
        )


@dataclass(frozen=True)
class DynamicsSettings(CosineSettings):
    """How a dynamics model is trained. The defaults are SlotFormer's."""

    steps: int | None = 500_000
    batch_size: int = 64
    # The folder that `statm extract` wrote.
    slots: str | None = None
    # The steps predicted in training.
    horizon: int = 10
    image_weight: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_positive(horizon=self.horizon)
        if not self.image_weight >= 0:
            raise ValueError(f"image_weight must not be negative, got {self.image_weight}")
