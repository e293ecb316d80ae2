"""The paper's block in plain PyTorch, on a `STATM`'s weights. Tensors have heads first, as suits the rivals."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import STATM

Attention = Callable[..., tuple]


def _project(block: STATM, slots: Tensor) -> tuple[Tensor, ...]:
    return block.attention.in_proj(slots).unflatten(-1, (6, block.heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _finish(block: STATM, slots: Tensor, time: Tensor, space: Tensor) -> Tensor:
    assert block.time_norm is not None
    mixed = block.space_norm(slots + block.attention.space_out(space.transpose(1, 2).flatten(2)))
    mixed = mixed + block.time_norm(slots + block.attention.time_out(time.transpose(1, 2).flatten(2)))
    return block.mlp_norm(mixed + block.mlp(mixed))


def ring_step(
    block: STATM, attention: Attention, slots: Tensor, ring: list[Tensor], position: Tensor, filled: int
) -> Tensor:
    """For inference: `ring` holds keys and values, [B, H, N, L, E], and is written in place."""
    q, k, v, q_time, k_time, v_time = _project(block, slots)
    keys, values = ring
    keys.index_copy_(3, position, k_time.unsqueeze(3))
    values.index_copy_(3, position, v_time.unsqueeze(3))
    return _finish(block, slots, *attention(q_time, keys[:, :, :, :filled], values[:, :, :, :filled], q, k, v, True))


def growing_step(block: STATM, attention: Attention, slots: Tensor, cache: tuple[Tensor, ...]) -> tuple[Tensor, tuple]:
    """For training: the cached keys and values grow by a frame."""
    q, k, v, q_time, *entry = _project(block, slots)
    keys, values = (torch.cat([*cache[i : i + 1], new.unsqueeze(3)], 3) for i, new in enumerate(entry))
    return _finish(block, slots, *attention(q_time, keys, values, q, k, v, True)), (keys, values)


def published_step(block: STATM, attention: Attention, history: list[Tensor]) -> Tensor:
    """Stacks the past slots, the current ones last, and projects them all again."""
    slots, layer, split = history[-1], block.attention.in_proj, 4 * block.attention.qkv_dim
    queries = functional.linear(slots, layer.weight[:split], layer.bias[:split]).unflatten(-1, (4, block.heads, -1))
    past = functional.linear(torch.stack(history, 2), layer.weight[split:], layer.bias[split:])
    q, k, v, q_time = queries.permute(2, 0, 3, 1, 4).unbind()
    keys, values = past.unflatten(-1, (2, block.heads, -1)).permute(3, 0, 4, 1, 2, 5).unbind()
    return _finish(block, slots, *attention(q_time, keys, values, q, k, v, True))
