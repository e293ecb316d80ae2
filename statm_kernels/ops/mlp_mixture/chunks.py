"""How a call is cut into chunks, and which of them keep their last hidden layer for the backward pass.

A row is one pair of a slot and a patch. A chunk has all the slots of its patches, since the softmax runs over them.
"""

import math
from typing import NamedTuple

import torch

from statm_kernels.ops.mlp_mixture.folded import Folded

# Values of one hidden layer in a chunk. On a CPU, what a chunk works on then stays in the last-level cache.
_CPU_VALUES_PER_THREAD = 576 * 1024
_GPU_VALUES = 5 << 26
# A GPU's backward pass holds three more layers for one chunk, so this many chunks add half a layer to the peak.
_GPU_TRAINING_CHUNKS = 6
_GPU_MIN_TRAINING_ROWS = 1 << 14  # fewer would leave it waiting for launches


class Chunk(NamedTuple):
    """Whole frames, or some patches of one frame. Either is contiguous in a tensor of [F, P, ...]."""

    frames: slice
    patches: slice
    keeps_last: bool = True  # otherwise the backward pass computes the last hidden layer again


def split(folded: Folded, training: bool) -> list[Chunk]:
    """Chunks of nearly equal size that cover the call, in order."""
    frames, slots, first_width = folded.slot_terms.shape
    patches = len(folded.position_terms)
    rows = frames * slots * patches
    width = max([first_width, *(len(layer.weight) for layer in folded.hidden)])
    if folded.slot_terms.is_cpu:
        count = math.ceil(rows * width / (_CPU_VALUES_PER_THREAD * max(2, torch.get_num_threads())))
    else:
        count = math.ceil(rows * width / _GPU_VALUES)
        if training:  # a single chunk would need as much memory as the plain form
            count = max(count, 2, min(_GPU_TRAINING_CHUNKS, rows // _GPU_MIN_TRAINING_ROWS))
    if count <= frames:
        return [Chunk(part, slice(0, patches)) for part in _parts(frames, count)]
    patch_parts = _parts(patches, min(patches, math.ceil(count / frames)))
    return [Chunk(slice(frame, frame + 1), part) for frame in range(frames) for part in patch_parts]


def with_recomputation(chunks: list[Chunk], folded: Folded, has_fast_matmul: bool) -> list[Chunk]:
    """The chunks, of which some give up their last hidden layer, as long as the call stays faster than the plain form.

    With our own matmul that is all of them. With torch's it is every other one, if folding has saved more than that.
    """
    if has_fast_matmul:
        return [chunk._replace(keeps_last=False) for chunk in chunks]
    slots = folded.slot_terms.shape[1]
    saved_work = 3 * folded.output.weight.numel() * (slots - 1) / slots  # for a row, forward and backward
    if not folded.hidden or saved_work < folded.hidden[-1].weight.numel() * 3 / 4:
        return chunks
    return [chunk._replace(keeps_last=index % 2 == 0) for index, chunk in enumerate(chunks)]


def _parts(size: int, count: int) -> list[slice]:
    return [slice(size * index // count, size * (index + 1) // count) for index in range(count)]
