"""The call on which `rectified_readout`'s compiled kernels are checked."""

from typing import TYPE_CHECKING

from statm_kernels.runtime.small_case import SmallInput, like

if TYPE_CHECKING:
    from statm_kernels.ops.readout.op import Inputs, Options

_IMAGES = 2
_POSITIONS = 277  # several tiles, the last of them partly filled


def small_call(inputs: "Inputs", options: "Options") -> tuple[tuple[SmallInput, ...], "Options"]:
    """Two small images. The shift is less than the gap of `x`, so their sum stays clear of the ReLU's kink."""
    small = (
        like(inputs.x, _IMAGES, _POSITIONS, gap=0.5),
        like(inputs.shift, scale=0.2),
        like(inputs.weight, scale=inputs.x.shape[2] ** -0.5),
        like(inputs.bias),
    )
    return small, options
