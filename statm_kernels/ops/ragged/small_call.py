"""The call on which `ragged_attention`'s compiled kernels are checked."""

from itertools import accumulate

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.runtime.small_case import DROPOUT_SEED, SmallInput, holding, like

# Each group's queries and keys: some that share a tile, some that lack either, and one of several tiles.
# There are enough for the search to take more than one round.
_SMALL_GROUPS = ((3, 5), (0, 2), (70, 75), (1, 4), *((0, 0),) * 30, (2, 0), (9, 9))
_LARGE_GROUPS = ((3, 0), (150, 145), (0, 9), (70, 65), (0, 0), (64, 64), (33, 70), (1, 20), (111, 80))


def small_call(inputs: Inputs, options: Options) -> tuple[tuple[SmallInput, ...], Options]:
    """A few groups of uneven sizes, whose average chooses the same kernels as the user's."""
    query_counts, key_counts = zip(*(_LARGE_GROUPS if inputs.has_large_groups else _SMALL_GROUPS), strict=True)
    small = (
        like(inputs.q, sum(query_counts)),
        like(inputs.k, sum(key_counts)),
        like(inputs.v, sum(key_counts)),
        holding(inputs.q_offsets, (0, *accumulate(query_counts))),
        holding(inputs.k_offsets, (0, *accumulate(key_counts))),
        holding(inputs.seed, DROPOUT_SEED),
    )
    # The user's numbers choose no binary, and a dropout of 1 would hide its faults.
    return small, options._replace(scale=None, dropout_p=0.25 if options.dropout_p else 0.0)
