"""The settings of a SlotContrast model, and of its training."""

import math
from dataclasses import dataclass
from typing import ClassVar

from statm_kernels.toolkit import expect_choice, expect_positive, expect_probability
from statm_models.backbone.pretrained import DEFAULT_BACKBONE, backbone_name
from statm_models.training.settings import Settings


@dataclass(frozen=True)
class SlotContrastConfig:
    """The defaults are the authors' model for MOVi-C. Each field is an override of `create`."""

    first_slots: ClassVar[str] = "learned"
    conditioned: ClassVar[bool] = False

    # A timm name, a hub repository or a folder.
    backbone: str = DEFAULT_BACKBONE
    # A multiple of the backbone's patch size.
    size: int = 336
    slots: int = 11
    dim: int = 64
    # The hidden size of the MLP from features to `dim`. None is twice the features' width.
    projection_dim: int | None = None
    # Of slot attention, on a clip's first frame and on the later ones.
    first_iterations: int = 3
    iterations: int = 2
    # The hidden size of the MLPs in slot attention and the predictor. None is 4 * dim.
    mlp_dim: int | None = None
    # The authors' "transformer", the "statm" block, or "none". None means "none".
    predictor: str | None = "transformer"
    heads: int = 4
    # Training clips are shorter than this, so it counts at inference.
    capacity: int | None = 24
    decoder_dims: tuple[int, ...] = (1024, 1024, 1024)

    def __post_init__(self) -> None:
        object.__setattr__(self, "backbone", backbone_name(self.backbone))
        object.__setattr__(self, "predictor", "none" if self.predictor is None else self.predictor)
        expect_choice("size", self.size, range(1, 2049))
        expect_choice("slots", self.slots, range(1, 257))
        expect_choice("predictor", self.predictor, ("transformer", "statm", "none"))
        expect_positive(dim=self.dim, heads=self.heads)
        expect_choice("first_iterations", self.first_iterations, range(1, 101))
        expect_choice("iterations", self.iterations, range(1, 101))
        optional = {"projection_dim": self.projection_dim, "mlp_dim": self.mlp_dim, "capacity": self.capacity}
        expect_positive(**{name: value for name, value in optional.items() if value is not None})
        if self.predictor != "none" and self.dim % self.heads:
            raise ValueError(f"heads must divide dim, got {self.heads} and {self.dim}")
        if not isinstance(self.decoder_dims, tuple | list) or not self.decoder_dims or min(self.decoder_dims) < 1:
            raise ValueError(
                f"decoder_dims must be a list of hidden sizes, such as [256, 256]; got {self.decoder_dims}"
            )
        object.__setattr__(self, "decoder_dims", tuple(self.decoder_dims))

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        if self.predictor == "none":
            return dict.fromkeys(("heads", "capacity"), "there is no predictor")
        return {"capacity": "the transformer has no memory"} if self.predictor == "transformer" else {}

    def expect_weights_fit(self, trained: "SlotContrastConfig") -> None:
        """Raise if weights that were trained under `trained` have the right shapes, but another meaning, here."""
        if self.heads != trained.heads:
            raise ValueError(
                f"its weights were trained with heads={trained.heads}, and would not work with {self.heads}"
            )


@dataclass(frozen=True)
class SlotContrastSettings(Settings):
    """How it is trained. The defaults are the authors' for MOVi-C."""

    batch_size: int = 64
    learning_rate: float = 4e-4
    # The learning rate rises from 0 for this long, and then falls exponentially to half. None is a fortieth of the run.
    warmup_steps: int | None = None
    frames: int = 4
    contrast_weight: float = 0.5
    temperature: float = 0.1
    # The chance that a clip is mirrored.
    flip: float = 0.5
    # A random square of each clip in place of the whole frame, as the authors train on YouTube-VIS.
    crop: bool = False
    # The most disk space for cached features. It changes no result.
    feature_cache_gb: float = 50.0

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_choice("frames", self.frames, range(2, 1025))
        expect_probability("flip", self.flip)
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be a positive number, got {self.temperature}")
        for name in ("warmup_steps", "contrast_weight", "feature_cache_gb"):
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or a positive number, got {value}")

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.contrast_weight:
            unused["temperature"] = "contrast_weight is 0"
        if self.crop:
            unused["feature_cache_gb"] = "random crops never repeat, so their features are not cached"
        return unused

    def learning_rate_factor(self, step: int, steps: int) -> float:
        warmup = steps // 40 if self.warmup_steps is None else self.warmup_steps
        if step < warmup:
            return step / warmup
        return 0.5 ** ((step - warmup) / (steps - warmup))
