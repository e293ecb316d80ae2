"""The settings of a CLEVRER extractor, and of its training."""

from dataclasses import dataclass
from typing import ClassVar

from statm_kernels.toolkit import expect_choice, expect_positive
from statm_models.training.settings import CosineSettings


@dataclass(frozen=True)
class ExtractorConfig:
    """The defaults are SlotFormer's SAVi for CLEVRER. Each field is an override of `create`."""

    first_slots: ClassVar[str] = "learned"
    conditioned: ClassVar[bool] = False

    size: int = 64
    slots: int = 7
    dim: int = 128
    cnn_dim: int = 64
    feature_dim: int = 128
    iterations: int = 2
    slot_mlp_dim: int = 256
    # An "mlp" on each slot alone, or the "statm" block.
    predictor: str = "mlp"
    heads: int = 4
    # Training clips are shorter than this, so it counts at extraction.
    capacity: int | None = 24
    decoder_dim: int = 64
    decoder_strides: tuple[int, ...] = (2, 2, 2, 1)
    prior_variance: float = 0.01

    def __post_init__(self) -> None:
        expect_positive(dim=self.dim, cnn_dim=self.cnn_dim, feature_dim=self.feature_dim)
        expect_choice("size", self.size, range(1, 1025))
        expect_choice("slots", self.slots, range(1, 257))
        expect_choice("predictor", self.predictor, ("mlp", "statm"))
        if not self.prior_variance > 0:
            raise ValueError(f"prior_variance must be positive, got {self.prior_variance}")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        if self.predictor == "statm":
            return {}
        return dict.fromkeys(("heads", "capacity"), "the predictor is an MLP, with no attention and no memory")


@dataclass(frozen=True)
class ExtractorSettings(CosineSettings):
    """How an extractor is trained. The defaults are SlotFormer's."""

    steps: int | None = 400_000
    batch_size: int = 64
    learning_rate: float = 1e-4
    max_grad_norm: float | None = 0.05
    frames: int = 6
    kl_weight: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_choice("frames", self.frames, range(1, 1025))
