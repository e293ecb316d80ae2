"""Writing what slots measured to a ring memory, and reading back its weighted mean."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import RingMemory, time_space_attention

_HEAD_DIM = 64


def remember(memory: RingMemory, values: Tensor, weights: Tensor, half_life: float) -> tuple[Tensor, RingMemory]:
    """Append a frame, and let each slot attend over its own past.

    Args:
        values: [N, D], what each slot measured in this frame.
        weights: [N], positive: how far each measurement is to be trusted.
        half_life: the frames in which an entry's weight halves.

    Returns:
        Each slot's mean of its remembered values, [N, D], and the memory with this frame in it.
    """
    slots, dim = values.shape
    heads = functional.pad(values, (0, -dim % _HEAD_DIM)).view(1, slots, -1, _HEAD_DIM)
    # The query picks a key's first channel, which holds the entry's log weight.
    query = torch.zeros_like(heads)
    query[..., 0] = 1
    memory = memory.append(query * weights.log()[:, None, None], heads)
    ages = torch.arange(memory.keys.shape[1], device=values.device)
    log_decay = -math.log(2) / half_life * ages
    age_keys = query[0, 0] * log_decay[:, None, None]
    recalled = time_space_attention(
        query, memory.keys, memory.values, None, None, None, count=memory.count, scale=1.0, age_keys=age_keys
    )
    return recalled.reshape(slots, -1)[:, :dim], memory
