"""The settings of a STEVE model, and of its training."""

from dataclasses import dataclass
from typing import ClassVar

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability
from statm_models.training.settings import Settings

# The side of the square of pixels that one token stands for.
PATCH = 4


@dataclass(frozen=True)
class STEVEConfig:
    """The defaults are STEVE's for MOVi-D and E. Each field is an override of `create`."""

    first_slots: ClassVar[str] = "gaussian"
    conditioned: ClassVar[bool] = False

    size: int = 128
    slots: int = 15
    dim: int = 192
    iterations: int = 2
    slot_mlp_dim: int = 192
    cnn_dim: int = 64
    # Of the features, and of the token decoder.
    model_dim: int = 192

    predictor_blocks: int = 1
    heads: int = 4
    # "cs" or "as" adds STATM's attention over the past; None is STEVE.
    temporal: str | None = None
    capacity: int | None = None
    # What the predictor's MLP is added to: the "attended" slots as in STEVE, or the block's "input" as in the paper.
    residual: str = "attended"

    vocabulary: int = 4096
    # Round the dVAE's tokens to one-hot, with a straight-through gradient.
    hard: bool = False
    decoder_blocks: int = 8
    decoder_heads: int = 4
    dropout: float = 0.1

    def __post_init__(self) -> None:
        sizes = ("dim", "iterations", "slot_mlp_dim", "cnn_dim", "model_dim", "heads", "vocabulary", "decoder_heads")
        expect_positive(**{name: getattr(self, name) for name in sizes})
        expect_choice("size", self.size, range(PATCH, 1025))
        expect_choice("slots", self.slots, range(1, 257))
        for name in ("predictor_blocks", "decoder_blocks"):
            expect_choice(name, getattr(self, name), range(1, 65))
        expect_choice("residual", self.residual, ("attended", "input"))
        expect_probability("dropout", self.dropout)
        if self.size % PATCH or self.model_dim % self.decoder_heads:
            raise ValueError(f"size must be a multiple of {PATCH}, and model_dim one of decoder_heads")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {} if self.temporal else {"capacity": "temporal is None, so the predictor has no memory"}


@dataclass(frozen=True)
class STEVESettings(Settings):
    """How STEVE is trained. `learning_rate` is the slot encoder's; the dVAE and the decoder have their own."""

    steps: int | None = 200_000
    batch_size: int = 24
    learning_rate: float = 1e-4
    dvae_rate: float = 3e-4
    decoder_rate: float = 3e-4
    warmup_steps: int = 30_000
    half_life: int = 250_000
    # Over so many steps the temperature falls from 1 to 0.1.
    cooling_steps: int = 30_000
    # Above 0, training has two stages: so many steps of the dVAE alone, and then the rest with the dVAE fixed.
    dvae_steps: int = 0
    frames: int = 3
    # Of the training split's videos: the first train, and the next choose the best model.
    train_share: float = 0.7
    validation_share: float = 0.15
    # At most so many clips of those, evenly spaced; None takes all.
    validation_clips: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_positive(warmup_steps=self.warmup_steps, half_life=self.half_life, cooling_steps=self.cooling_steps)
        expect_positive(validation_clips=1 if self.validation_clips is None else self.validation_clips)
        expect_choice("frames", self.frames, range(1, 1025))
        expect_choice("dvae_steps", self.dvae_steps, range(self.steps or 2**31))
        for name in ("dvae_rate", "decoder_rate", "train_share", "validation_share"):
            expect_probability(name, getattr(self, name))
        if not 0 < self.train_share <= 1 - self.validation_share + 1e-9:
            raise ValueError("train_share must be above 0, and with validation_share at most 1")

    def unused(self) -> dict[str, str]:
        return super().unused() | ({} if self.validation_share else {"validation_clips": "validation_share is 0"})
