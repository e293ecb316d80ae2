"""How a call is cut into chunks. A chunk has all the slots of its patches, since the softmax runs over them."""

import math
from typing import NamedTuple

import torch

from statm_kernels.ops.mlp_mixture.folded import Folded

# Values of one hidden layer in a chunk. On a CPU, what a chunk works on then stays in the last-level cache.
_CPU_VALUES_PER_THREAD = 576 * 1024
# On a GPU each chunk costs launches, and chunks only bound the memory: 2.5 GiB for a layer in float32.
_GPU_VALUES = 5 << 27


class Chunk(NamedTuple):
    """Whole frames, or some patches of one frame. Either is contiguous in a tensor of [F, P, ...]."""

    frames: slice
    patches: slice


def split(folded: Folded, keeps_hidden: bool) -> list[Chunk]:
    """Chunks of nearly equal size that cover the call, in order.

    Args:
        keeps_hidden: whether the hidden layers wait for a backward pass. Chunks would then save a GPU no memory.
    """
    frames, slots, first_width = folded.slot_terms.shape
    patches = len(folded.position_terms)
    values = frames * slots * patches * max([first_width, *(len(layer.weight) for layer in folded.hidden)])
    if folded.slot_terms.is_cpu:
        count = math.ceil(values / (_CPU_VALUES_PER_THREAD * max(2, torch.get_num_threads())))
    else:
        count = 1 if keeps_hidden else math.ceil(values / _GPU_VALUES)
    if count <= frames:
        return [Chunk(part, slice(0, patches)) for part in _parts(frames, count)]
    patch_parts = _parts(patches, min(patches, math.ceil(count / frames)))
    return [Chunk(slice(frame, frame + 1), part) for frame in range(frames) for part in patch_parts]


def _parts(size: int, count: int) -> list[slice]:
    return [slice(size * index // count, size * (index + 1) // count) for index in range(count)]
