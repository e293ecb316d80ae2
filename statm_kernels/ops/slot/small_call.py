"""The call on which `slot_attention`'s compiled kernels are checked."""

from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.runtime.small_case import SmallInput, like

_BATCH = 2
_POSITIONS = 277  # more than one span of two tiles, and the last tile is partly filled


def small_call(inputs: Inputs, options: Options) -> tuple[tuple[SmallInput, ...], Options]:
    """Two samples of a few positions."""
    small = (
        like(inputs.q, _BATCH),
        like(inputs.k, _BATCH, _POSITIONS),
        like(inputs.v, _BATCH, _POSITIONS),
        like(inputs.norm_weight, scale=0.2, mean=1.0),
        like(inputs.norm_bias, scale=0.2),
        like(inputs.slot_mask, _BATCH),
    )
    # The user's numbers choose no binary, and extreme ones would hide its faults.
    return small, options._replace(scale=None, epsilon=1e-3, norm_eps=1e-3)
