"""How a SAVi model is trained."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice
from statm_models.training.settings import Settings


@dataclass(frozen=True)
class SAViSettings(Settings):
    """The defaults are the paper's."""

    # None is 5,000 steps, or a twentieth of a shorter run than the paper's.
    warmup_steps: int | None = None
    frames: int = 6
    # Shorter clips for the first 60% of the steps. They cost less, and long ones then teach recovery from occlusion.
    early_frames: int | None = None
    # SAVi++'s random crop.
    crop: bool = False
    # For your own videos: clips start anywhere, skip frames, and are cropped and mirrored. With little footage,
    # slots would otherwise learn fixed regions by heart.
    augment: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_choice("frames", self.frames, range(1, 1025))
        expect_choice("early_frames", 1 if self.early_frames is None else self.early_frames, range(1, 1025))
        expect_choice("warmup_steps", self.warmup_steps or 0, range(2**31))
