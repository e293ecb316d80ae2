"""What the deferred tensors of an MLP broadcast decoder can be, from its slots to its masked features.

Shapes: F frames, N slots in a frame, S = F * N, D slot size, P patches, C channels.
"""

from dataclasses import dataclass

from torch import Tensor

from statm_kernels.adapt.deferred import Term


@dataclass
class Progress:
    """How far one call has come."""

    has_positions: bool = False
    has_masks: bool = False
    is_mixed: bool = False
    hidden_width: int = 0  # of the widest hidden layer, once there are masks


@dataclass
class Slots(Term):
    """`value`, broadcast to the deferred tensor's shape."""

    description = "slots"
    value: Tensor
    progress: Progress


@dataclass(eq=False)
class Network:
    """The layers that each sum of a slot and a position has passed through."""

    slots: Tensor  # [S, D]
    positions: Tensor  # [P, D]
    progress: Progress
    weights: tuple[Tensor, ...] = ()
    biases: tuple[Tensor | None, ...] = ()
    is_rectified: bool = False  # whether a ReLU follows the last layer; one follows each of the others
    has_views: bool = False

    @property
    def width(self) -> int:
        return len(self.weights[-1]) if self.weights else self.slots.shape[1]


@dataclass
class Activations(Term):
    """Some channels of a network's output: a reshape of [S, P, channels]."""

    description = "per-slot activations"
    network: Network
    channels: range


@dataclass(eq=False)
class Mixture:
    """What the kernel gave."""

    network: Network
    feature_channels: range
    slot_count: int
    features: Tensor  # [F, P, C]


@dataclass
class Masks(Term):
    """A reshape of [F, N, P]."""

    description = "masks"
    value: Tensor
    mixture: Mixture


@dataclass
class Weighted(Term):
    """Each slot's features times its mask: a reshape of [F, N, P, C]."""

    description = "masked features"
    mixture: Mixture
