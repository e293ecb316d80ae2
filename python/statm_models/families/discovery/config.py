"""The settings of a model that is fitted to one video."""

from dataclasses import dataclass

from statm_kernels.toolkit import expect_choice
from statm_models.backbone.pretrained import DEFAULT_BACKBONE, backbone_name

# Each video is clustered into this many parts. Slot attention's kernels take up to 64.
PARTS = 48


@dataclass(frozen=True)
class DiscoveryConfig:
    """Each field is an option of `discover`."""

    slots: int = 7
    backbone: str = DEFAULT_BACKBONE
    # Frames are resized to about this many patches, in their own aspect ratio.
    patches: int = 780
    # The frames that the memory holds, the current one included.
    capacity: int = 24

    def __post_init__(self) -> None:
        expect_choice("slots", self.slots, range(2, 33))
        expect_choice("patches", self.patches, range(64, 8193))
        expect_choice("capacity", self.capacity, range(1, 1025))
        object.__setattr__(self, "backbone", backbone_name(self.backbone))

    def expect_weights_fit(self, trained: "DiscoveryConfig") -> None:
        """Raise if slots that were fitted under the config `trained` would not work under this one."""
        if self.patches != trained.patches:
            raise ValueError(f"its slots were fitted to {trained.patches} patches; run discover again for other ones")
