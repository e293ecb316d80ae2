"""`ragged_attention`, forward with backward, on packed videos with Action Genome's group sizes.

The rivals start and end with packed rows, as the model's other layers need them. Their masks and indices are built
beforehand, as our offsets are.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from bench.suite import Case, Contest, Size, Suite
from statm_kernels import ragged_attention
from statm_kernels.diagnostics.rivals import with_backward

HEADS, WIDTH, FRAMES = 8, 242, 23
LAYERS = ("skel", "tkel 1", "tkel 2", "sta 1", "sta 2")


def cases(device: torch.device, size: Size) -> list[Case]:
    dtypes = ("float32", "bfloat16") if device.type == "cuda" else ("float32",)
    chosen = {
        "toy": [("tkel 2", 1, "float32")],
        "short": product(LAYERS[1::2], [32], dtypes[-1:]),
        "full": product(LAYERS, (1, 8, 64), dtypes),
    }[size]
    return [dict(zip(("layer", "videos", "dtype"), case, strict=True)) for case in chosen]


def group_sizes(layer: str, videos: int) -> tuple[Tensor, Tensor]:
    """Queries and keys. A frame has 1 to 9 pairs, 2.1 on average."""
    pairs = (1 + torch.poisson(torch.full((videos, FRAMES), 1.1))).clamp(max=9).long()
    if layer == "skel":
        return pairs.flatten(), pairs.flatten()
    if layer.startswith("tkel"):
        keys = (pairs[:, 1:] + pairs[:, :-1]).flatten()
        return keys if layer == "tkel 1" else pairs[:, 1:].flatten(), keys
    keys = torch.randint(1, 11, (int(pairs.sum()),)).clamp(max=4)
    return keys if layer == "sta 1" else torch.ones_like(keys), keys


def padded_sdpa(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor, mask: Tensor, real: Tensor) -> tuple:
    """Heads are widened to a multiple of 8, without which a GPU's fused kernels refuse them."""
    q, k, v = (
        functional.pad(x, (0, -WIDTH % 8 * x.is_cuda))[i].transpose(1, 2)
        for x, i in ((q, rows), (k, columns), (v, columns))
    )
    out = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None], scale=WIDTH**-0.5)
    return (out.transpose(1, 2).flatten(0, 1)[real, :, :WIDTH],)


def flex(q: Tensor, k: Tensor, v: Tensor, blocks: BlockMask) -> tuple:
    q, k, v = (functional.pad(x, (0, 256 - WIDTH)).transpose(0, 1)[None] for x in (q, k, v))
    return (flex_attention(q, k, v, block_mask=blocks, scale=WIDTH**-0.5)[0].transpose(0, 1)[..., :WIDTH],)


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    sizes = [x.to(device) for x in group_sizes(case["layer"], case["videos"])]
    offsets, dtype = [functional.pad(x.cumsum(0), (1, 0)) for x in sizes], getattr(torch, case["dtype"])
    leaves: Any = [
        torch.randn(int(sizes[side].sum()), HEADS, WIDTH, dtype=dtype, device=device, requires_grad=True)
        for side in (0, 1, 1)
    ]
    steps = [torch.arange(int(x.max()), device=device) for x in sizes]
    masks = [step < x[:, None] for step, x in zip(steps, sizes, strict=True)]
    indices = [(start[:-1, None] + step) * mask for start, step, mask in zip(offsets, steps, masks, strict=True)]
    padding: Any = *indices, masks[1], masks[0].flatten().nonzero()[:, 0]
    forms: dict[str, Callable] = {
        "ours": lambda: (ragged_attention(*leaves, *offsets),),
        "sdpa": partial(padded_sdpa, *leaves, *padding),
    }
    if compiled:
        forms["compiled sdpa"] = partial(torch.compile(padded_sdpa, dynamic=False), *leaves, *padding)
    if compiled and device.type == "cuda":  # on a CPU it has no backward pass
        asks, answers = (torch.repeat_interleave(x) for x in sizes)
        lengths = len(asks), len(answers)
        blocks = create_block_mask(lambda b, h, i, j: asks[i] == answers[j], None, None, *lengths, device)
        compiled_flex: Callable = torch.compile(flex, dynamic=False)
        forms["flex"] = partial(compiled_flex, *leaves, blocks)
    moved = 5 * leaves[0].nbytes + 6 * leaves[1].nbytes
    return Contest({name: with_backward(form, leaves) for name, form in forms.items()}, moved)


SUITE = Suite(cases, contest, groups=("dtype", "videos"))
