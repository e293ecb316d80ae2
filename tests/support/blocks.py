"""Small `STATM` blocks, and their comparison with the composed block in float64."""

import copy

import torch

from statm_kernels import STATM, RingMemory, use_backend
from tests.support.compare import assert_agree, gradients

ODD_SIZES = {"dim": 20, "heads": 3, "qkv_dim": 18, "mlp_dim": 37}


def scrambled_block(device, **settings):
    """Fresh biases are 0 and fresh gains 1, which would hide a mix-up between them."""
    block = STATM(**settings)
    for parameter in block.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return block.to(device)


def in_float64(compute, block, *tensors):
    with use_backend("reference"):
        return compute(
            copy.deepcopy(block).double(), *(x.detach().double().requires_grad_(x.requires_grad) for x in tensors)
        )


def assert_inference_matches(block, clip, tolerance, slot_mask=None):
    @torch.no_grad()
    def infer(block, clip):
        def step(slots, memory):
            return block(slots, memory, slot_mask=slot_mask)

        streamed, stream = run_steps(step, clip, RingMemory(block.capacity).stream())
        copied, memory = run_steps(step, clip[:, :2])
        found = {"stream": streamed, "value": copied, "rollout": block.rollout(clip, 3, slot_mask=slot_mask)}
        return found | {"ring": stream.values, "count": stream.count, "short ring": memory.keys}

    assert_agree(infer(block, clip), in_float64(infer, block, clip), tolerance)


def assert_training_matches(block, clip, tolerance, slot_mask=None):
    def loop(block, clip):
        return gradients(
            run_steps(lambda slots, memory: block(slots, memory, slot_mask=slot_mask), clip)[0].float(), block, clip
        )

    clip = clip.detach().requires_grad_()
    expected = in_float64(loop, block, clip)
    assert_agree(loop(block, clip), expected, tolerance)
    assert_agree(gradients(block.sequence(clip, slot_mask=slot_mask).float(), block, clip), expected, tolerance)


def small_block(capacity=3, **settings):
    return STATM(16, 2, 16, 32, capacity, **settings)


def run_steps(step, clip, memory=None):
    outputs = []
    for slots in clip.unbind(1):
        out, memory = step(slots, memory)
        outputs.append(out)
    return torch.stack(outputs, 1), memory
