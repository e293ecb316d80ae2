"""The call on which the fused group norm's compiled kernels are checked."""

from typing import TYPE_CHECKING

from statm_kernels.runtime.small_case import SmallInput, like

if TYPE_CHECKING:
    from statm_kernels.ops.group_norm.fused import Inputs, Options

_IMAGES = (2, 19, 15)  # B, H and W: more than one span, and a last tile that is partly filled


def small_call(inputs: "Inputs", options: "Options") -> tuple[tuple[SmallInput, ...], "Options"]:
    """Two small images, whose values are near 1 or -1 after the norm, and so stay clear of the ReLU's kink."""
    small = (
        like(inputs.x, *_IMAGES, scale=0.3, mean=1.0, gap=2.0),
        like(inputs.weight, scale=0.1, mean=1.0),
        like(inputs.bias, scale=0.1),
        like(inputs.residual, *_IMAGES, scale=0.1),
    )
    return small, options._replace(eps=1e-3)
