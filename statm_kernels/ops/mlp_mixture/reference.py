"""The mixture in plain PyTorch. This defines what the other files compute.

Shapes: F frames, N slots, D slot size, P patches, C channels.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Mixture(NamedTuple):
    """What slots decode to."""

    masks: Tensor  # [F, N, P]
    features: Tensor  # [F, P, C]


def mlp_mixture_reference(slots: Tensor, position: Tensor, layers: Sequence[Callable[[Tensor], Tensor]]) -> Mixture:
    """Call every layer on every pair of `slots`, [F, N, D], and `position`, [P, D]. The last output is the logit."""
    x = slots[:, :, None] + position
    for layer in layers[:-1]:
        x = layer(x).relu()
    outputs = layers[-1](x)
    masks = outputs[..., -1].softmax(dim=1)
    return Mixture(masks, (masks[..., None] * outputs[..., :-1]).sum(dim=1))
