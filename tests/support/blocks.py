"""Small `STATM` blocks, and their comparison with the composed block in float64."""

import copy
from functools import partial

import torch

from statm_kernels import STATM, RingMemory, use_backend
from tests.support.compare import assert_agree, gradients

ODD_SIZES = {"dim": 20, "heads": 3, "qkv_dim": 18, "mlp_dim": 37}


def scrambled_block(device, **settings):
    """A block with random biases and norm weights. New ones are 0 and 1, which would hide a mix-up."""
    block = STATM(**settings)
    for parameter in block.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return block.to(device)


def in_float64(compute, block, *tensors):
    """Return `compute(block, *tensors)` on float64 copies, on the reference backend."""
    doubles = [x.detach().double().requires_grad_(x.requires_grad) for x in tensors]
    with use_backend("reference"):
        return compute(copy.deepcopy(block).double(), *doubles)


def assert_inference_matches(block, clip, tolerance, slot_mask=None):
    """Check a stream, single steps and a rollout against float64, and the memories that they leave."""

    @torch.no_grad()
    def infer(block, clip):
        step = partial(block, slot_mask=slot_mask)
        streamed, stream = run_steps(step, clip, RingMemory(block.capacity).stream())
        stepped, memory = run_steps(step, clip[:, :2])
        return {
            "stream": streamed,
            "steps": stepped,
            "rollout": block.rollout(clip, 3, slot_mask=slot_mask),
            "ring": stream.values,
            "count": stream.count,
            "short ring": memory.keys,
        }

    assert_agree(infer(block, clip), in_float64(infer, block, clip), tolerance)


def assert_training_matches(block, clip, tolerance, slot_mask=None):
    """Check the outputs and gradients of single steps and of `sequence` against float64."""

    def step_by_step(block, clip):
        out, _ = run_steps(partial(block, slot_mask=slot_mask), clip)
        return gradients(out.float(), block, clip)

    clip = clip.detach().requires_grad_()
    expected = in_float64(step_by_step, block, clip)
    assert_agree(step_by_step(block, clip), expected, tolerance)
    whole_clip = block.sequence(clip, slot_mask=slot_mask)
    assert_agree(gradients(whole_clip.float(), block, clip), expected, tolerance)


def small_block(capacity=3, **settings):
    return STATM(dim=16, heads=2, qkv_dim=16, mlp_dim=32, capacity=capacity, **settings)


def run_steps(step, clip, memory=None):
    """Call `step(slots, memory)` on each frame of a [B, T, N, D] clip. Return the outputs and the last memory."""
    outputs = []
    for slots in clip.unbind(1):
        out, memory = step(slots, memory)
        outputs.append(out)
    return torch.stack(outputs, 1), memory
