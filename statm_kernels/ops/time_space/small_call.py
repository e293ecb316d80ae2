"""The call on which `time_space_attention`'s compiled kernels are checked."""

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.small_case import DROPOUT_SEED, SmallInput, holding, like

_BATCH = 2
# More frames than a program has in flight, unless a frame is so large that a program has only a few.
_LONG_RING = 37
_SHORT_RING = 11
_LARGE_FRAME = 2048


def small_call(inputs: Inputs, options: Options) -> tuple[tuple[SmallInput, ...], Options]:
    """Two samples: one whose ring has wrapped around, and one whose ring is not yet full."""
    _, slots, heads, head_dim = inputs.query.shape
    length = _SHORT_RING if slots * heads * head_dim > _LARGE_FRAME else _LONG_RING
    small = (
        like(inputs.q_time, _BATCH),
        like(inputs.keys, _BATCH, length),
        like(inputs.values, _BATCH, length),
        like(inputs.q, _BATCH),
        like(inputs.k, _BATCH),
        like(inputs.v, _BATCH),
        like(inputs.age_keys, length),
        like(inputs.age_values, length),
        holding(inputs.counts, [length + 5, 3]),
        like(inputs.slot_mask, _BATCH),
        holding(inputs.seed, DROPOUT_SEED),
    )
    # The user's numbers choose no binary, and a dropout of 1 or a window of 1 would hide its faults.
    dropout_p = 0.25 if options.dropout_p else 0.0
    window = slots // 2 + 1 if options.window else 0
    return small, options._replace(scale=None, dropout_p=dropout_p, window=window)
