"""The paper's block in plain PyTorch, on a `STATM`'s weights. Tensors have heads first, as suits the rivals."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.layers.statm import STATM

# A rival of the op: (q_time, keys, values, q, k, v, separate) -> (time, space), or their sum.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, ...]]


class KVCache(NamedTuple):
    """The keys and values of past frames, each [B, H, N, L, E]."""

    keys: Tensor
    values: Tensor


def _project(block: STATM, slots: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, q_time, k_time and v_time, each [B, H, N, E]."""
    return block.attention.in_proj(slots).unflatten(-1, (6, block.heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _finish(block: STATM, slots: Tensor, time: Tensor, space: Tensor) -> Tensor:
    """Everything after attention: the output projections, the residuals and norms, and the MLP."""
    assert block.time_norm is not None
    mixed = block.space_norm(slots + block.attention.space_out(space.transpose(1, 2).flatten(2)))
    mixed = mixed + block.time_norm(slots + block.attention.time_out(time.transpose(1, 2).flatten(2)))
    return block.mlp_norm(mixed + block.mlp(mixed))


def ring_step(
    block: STATM, attention: Attention, slots: Tensor, ring: KVCache, position: Tensor, filled: int
) -> Tensor:
    """An inference step on slots [B, N, D]. It writes to `ring` at `position`, and reads its first `filled` frames."""
    q, k, v, q_time, k_time, v_time = _project(block, slots)
    ring.keys.index_copy_(3, position, k_time.unsqueeze(3))
    ring.values.index_copy_(3, position, v_time.unsqueeze(3))
    time, space = attention(q_time, ring.keys[:, :, :, :filled], ring.values[:, :, :, :filled], q, k, v, True)
    return _finish(block, slots, time, space)


def growing_step(block: STATM, attention: Attention, slots: Tensor, cache: KVCache | None) -> tuple[Tensor, KVCache]:
    """A training step on slots [B, N, D]. Returns the prediction, and a new cache with one more frame."""
    q, k, v, q_time, k_time, v_time = _project(block, slots)
    if cache is not None and cache.keys.shape[3] == block.capacity:
        cache = KVCache(cache.keys[:, :, :, 1:], cache.values[:, :, :, 1:])
    past_keys = [] if cache is None else [cache.keys]
    past_values = [] if cache is None else [cache.values]
    keys = torch.cat([*past_keys, k_time.unsqueeze(3)], 3)
    values = torch.cat([*past_values, v_time.unsqueeze(3)], 3)
    time, space = attention(q_time, keys, values, q, k, v, True)
    return _finish(block, slots, time, space), KVCache(keys, values)


def published_step(block: STATM, attention: Attention, history: list[Tensor]) -> Tensor:
    """A step with no cache: it stacks the past slots, the current ones last, and projects them all again."""
    slots = history[-1]
    layer = block.attention.in_proj
    split = 4 * block.attention.qkv_dim  # where the weights of k_time and v_time start
    current = functional.linear(slots, layer.weight[:split], layer.bias[:split]).unflatten(-1, (4, block.heads, -1))
    past = functional.linear(torch.stack(history, 2), layer.weight[split:], layer.bias[split:])
    q, k, v, q_time = current.permute(2, 0, 3, 1, 4).unbind()
    keys, values = past.unflatten(-1, (2, block.heads, -1)).permute(3, 0, 4, 1, 2, 5).unbind()
    time, space = attention(q_time, keys, values, q, k, v, True)
    return _finish(block, slots, time, space)
