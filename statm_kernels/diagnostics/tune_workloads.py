"""The calls that `tune` times: each op and layer, at the presets' sizes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from statm_kernels.diagnostics.timing import Call
from statm_kernels.layers.broadcast_decoder import BroadcastDecoder
from statm_kernels.layers.slot_attention import SlotAttention
from statm_kernels.layers.statm import STATM
from statm_kernels.layers.statm_dynamics import STATMDynamics
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.ops.ragged import ragged_attention
from statm_kernels.ops.time_space import time_space_attention

# From a dtype, the slot counts and a batch size, to calls on the current GPU.
Workloads = Callable[[torch.dtype, Sequence[int], int], Iterator[Call]]
_HEADS = 4


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def _with_backward(forward: Callable[..., Tensor], inputs: Sequence[Tensor], layer: nn.Module | None = None) -> Call:
    leaves = [*inputs, *(layer.parameters() if layer is not None else ())]
    return lambda: torch.autograd.grad(forward(*inputs).sum(), leaves, allow_unused=True)


def _without_grad(forward: Callable[..., object], *arguments: object) -> Call:
    return partial(torch.no_grad()(forward), *arguments)


def _time_space(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    for slots, head_dim, frames in product(slot_counts, (32, 64), (6, 24)):
        q_time, q, k, v = (_random(dtype, batch, slots, _HEADS, head_dim) for _ in range(4))
        keys, values = (_random(dtype, batch, frames, slots, _HEADS, head_dim) for _ in range(2))
        yield _with_backward(time_space_attention, [q_time, keys, values, q, k, v])


def _block(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    for slots, (qkv_dim, mlp_dim) in product(slot_counts, [(128, 256), (256, 1024)]):
        block = STATM(qkv_dim=qkv_dim, mlp_dim=mlp_dim).to("cuda", dtype)
        clip = _random(dtype, batch, 6, slots, 128)
        yield _without_grad(block.rollout, clip, 12)
        yield _with_backward(partial(block.rollout, steps=1), [clip], block)


def _slot_attention(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    for slots, (positions, width) in product(slot_counts, [(4096, 32), (4096, 64), (4096, 128), (1024, 192)]):
        layer = SlotAttention(128, width).to("cuda", dtype)
        inputs = [_random(dtype, batch, slots, 128), _random(dtype, batch, positions, width)]
        yield _with_backward(layer, inputs, layer)


def _ragged(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    """STKET's groups: a few pairs in each of a video's frames. Then groups of hundreds of rows."""
    sizes = torch.arange(30 * batch) % 5 + 1
    offsets = nn.functional.pad(sizes.cumsum(0), (1, 0)).cuda()
    attend = partial(_attend_within, offsets)
    for head_dim in (242, 1940):
        yield _with_backward(attend, [_random(dtype, int(sizes.sum()), 8, head_dim) for _ in "qkv"])
    attend = partial(_attend_within, 200 * torch.arange(batch + 1).cuda())
    for head_dim in (32, 64):
        yield _with_backward(attend, [_random(dtype, 200 * batch, 8, head_dim) for _ in "qkv"])


def _attend_within(offsets: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ragged_attention(q, k, v, offsets, offsets)


def _decoder(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    decoder = BroadcastDecoder().to("cuda", dtype)
    slots = _random(dtype, batch, slot_counts[0], 128)
    yield _with_backward(decoder.masks, [slots], decoder)


def _group_norm(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    """The four stages of SAVi++'s ResNet."""
    for channels, side in [(64, 128), (128, 64), (256, 32), (512, 16)]:
        norm = nn.GroupNorm(32, channels).to("cuda", dtype)
        images = _random(dtype, batch, side, side, channels).permute(0, 3, 1, 2).detach().requires_grad_()
        yield _with_backward(partial(group_norm, norm, relu=True), [images], norm)


def _dynamics(dtype: torch.dtype, slot_counts: Sequence[int], batch: int) -> Iterator[Call]:
    dynamics = STATMDynamics().to("cuda", dtype).eval()
    for slots in slot_counts:
        yield _without_grad(dynamics.rollout, _random(dtype, batch, 6, slots, 128), 6)


WORKLOADS: dict[str, Workloads] = {
    "time_space": _time_space,
    "block": _block,
    "slot_attention": _slot_attention,
    "ragged": _ragged,
    "decoder": _decoder,
    "group_norm": _group_norm,
    "dynamics": _dynamics,
}
