"""The call on which `ragged_attention`'s compiled kernels are checked."""

from itertools import accumulate

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.runtime.small_case import DROPOUT_SEED, SmallInput, holding, like

# Groups that share a tile, groups without queries or without keys, and one of several tiles.
_QUERY_OFFSETS = (0, *accumulate((3, 0, 70, 1, 2, 9)))
_KEY_OFFSETS = (0, *accumulate((5, 2, 75, 4, 0, 9)))


def small_call(inputs: Inputs, options: Options) -> tuple[tuple[SmallInput, ...], Options]:
    """A few groups of uneven sizes."""
    small = (
        like(inputs.q, _QUERY_OFFSETS[-1]),
        like(inputs.k, _KEY_OFFSETS[-1]),
        like(inputs.v, _KEY_OFFSETS[-1]),
        holding(inputs.q_offsets, _QUERY_OFFSETS),
        holding(inputs.k_offsets, _KEY_OFFSETS),
        holding(inputs.seed, DROPOUT_SEED),
    )
    # The user's numbers choose no binary, and a dropout of 1 would hide its faults.
    return small, options._replace(scale=None, dropout_p=0.25 if options.dropout_p else 0.0)
