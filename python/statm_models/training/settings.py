"""What a training run is, apart from its model and data."""

import math
from dataclasses import dataclass

from statm_kernels.toolkit import PRECISIONS, expect_choice, expect_positive, expect_probability


@dataclass(frozen=True)
class Settings:
    """Everything here changes the weights, so a run can only be resumed with the same values. Families add to it."""

    steps: int | None = 100_000
    # Passes over the data, used if `steps` is None.
    epochs: int = 1
    # Of one update, over all ranks and accumulated parts.
    batch_size: int = 32
    learning_rate: float = 2e-4
    # None leaves gradients unclipped.
    max_grad_norm: float | None = 0.05
    seed: int = 0
    # One of `PRECISIONS`. TF32 is what the papers' frameworks use on an A100; on a CPU it is float32.
    precision: str = "tf32"
    # Steps between validations, whose best model is the run's result. None leaves it to the family.
    validate_every: int | None = None
    # A metric of the family's evaluation, or "loss". None is the family's choice.
    validation_metric: str | None = None

    def __post_init__(self) -> None:
        expect_positive(steps=1 if self.steps is None else self.steps, epochs=self.epochs, batch_size=self.batch_size)
        expect_positive(validate_every=1 if self.validate_every is None else self.validate_every)
        expect_choice("seed", self.seed, range(2**32))
        expect_choice("precision", self.precision, PRECISIONS)
        for name in ("learning_rate", "max_grad_norm"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {} if self.steps is None else {"epochs": "steps gives the length of the run"}

    def learning_rate_factor(self, step: int, steps: int) -> float:
        """What `learning_rate` is multiplied by at that step of `steps`, unless the task has its own schedule."""
        return 1.0


@dataclass(frozen=True)
class CosineSettings(Settings):
    """SlotFormer's schedule: from a hundredth of the learning rate up to it, and along half a cosine back."""

    max_grad_norm: float | None = None
    warmup_share: float = 0.025

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_probability("warmup_share", self.warmup_share)

    def learning_rate_factor(self, step: int, steps: int) -> float:
        return warm_cosine(step, int(self.warmup_share * steps), steps, floor=0.01)


def warm_cosine(step: int, warmup: int, steps: int, floor: float = 0.0) -> float:
    """The factor on the peak learning rate: a line up from `floor`, then half a cosine back to it."""
    if step < warmup:
        share = step / warmup
    else:
        angle = math.pi * (step - warmup) / max(steps - warmup, 1)
        share = (1 + math.cos(angle)) / 2
    return floor + (1 - floor) * share
