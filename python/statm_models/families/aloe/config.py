"""The settings of an Aloe model, and of its training."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability
from statm_models.training.settings import CosineSettings


@dataclass(frozen=True)
class AloeConfig:
    """Each field is an override of `create`. Training takes `slot_count` and `slot_dim` from the stored slots."""

    slot_count: int = 7
    slot_dim: int = 128
    # It reads so many frames, each so many after the one before.
    frames: int = 25
    stride: int = 5
    question_words: int = 20
    choice_words: int = 12
    # A head is 4 wider than a word's embedding.
    embedding_dim: int = 14
    heads: int = 8
    mlp_dim: int = 512
    layers: int = 12
    answer_dim: int = 128
    dropout: float = 0.1
    # A digest of the extractor whose slots it was trained on.
    extractor: str | None = None

    def __post_init__(self) -> None:
        sizes = (
            "slot_count",
            "slot_dim",
            "frames",
            "stride",
            "question_words",
            "choice_words",
            "embedding_dim",
            "heads",
        )
        expect_positive(**{name: getattr(self, name) for name in (*sizes, "mlp_dim", "answer_dim")})
        expect_choice("layers", self.layers, range(1, 65))
        expect_probability("dropout", self.dropout)

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {"stride": "the model reads a single frame"} if self.frames == 1 else {}

    @property
    def span(self) -> int:
        """The video's frames from the first that the model reads to the last."""
        return (self.frames - 1) * self.stride + 1


@dataclass(frozen=True)
class AloeSettings(CosineSettings):
    """How Aloe is trained. `batch_size` counts questions."""

    steps: int | None = 300_000
    batch_size: int = 128
    learning_rate: float = 1e-4
    # The folder that `statm extract` wrote.
    slots: str | None = None
