"""The calls whose parity `check --all` prints: every public op and layer, on each of its paths.

Sizes are odd, so that tiles are partly filled.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.layers.broadcast_decoder import BroadcastDecoder
from statm_kernels.layers.mlp_decoder import MLPDecoder
from statm_kernels.layers.slot_attention import SlotAttention
from statm_kernels.layers.stateful_predictor import StatefulPredictor
from statm_kernels.layers.statm import STATM
from statm_kernels.layers.statm_dynamics import STATMDynamics
from statm_kernels.layers.time_space_attention import TimeSpaceAttention
from statm_kernels.ops.ragged import ragged_attention
from statm_kernels.ops.slot import slot_attention
from statm_kernels.ops.time_space import time_space_attention

Outputs = Tensor | Sequence[Tensor]


class Subject(NamedTuple):
    """One call of an op or a layer."""

    call: Callable[..., Outputs]  # takes the layer, if there is one, and then the inputs
    shapes: Sequence[tuple[int, ...]]  # of the inputs, which are random
    layer: Callable[[], nn.Module] | None = None
    before_relus: Sequence[str] = ()  # the names of its parts that a ReLU follows
    differentiated: bool = True


def _time_space(q_time: Tensor, *others: Tensor, **options: Any) -> Outputs:
    count = torch.tensor([2, 5, 13], device=q_time.device)  # a ring that is filling, one that is full, one that wrapped
    slot_mask = torch.arange(11, device=q_time.device) < torch.tensor([[11], [4], [9]], device=q_time.device)
    keys, values, q, k, v = others
    return time_space_attention(q_time, keys, values, q, k, v, count=count, slot_mask=slot_mask, **options)


def _ragged(q: Tensor, k: Tensor, v: Tensor) -> Outputs:
    q_offsets, k_offsets = torch.tensor([[0, 1, 4, 4, 13, 23], [0, 2, 5, 6, 15, 37]], device=q.device)
    return ragged_attention(q, k, v, q_offsets, k_offsets)


def _steps(layer: nn.Module, clip: Tensor) -> Outputs:
    memory = None
    outputs = []
    for slots in clip.unbind(1):
        out, memory = layer(slots, memory)
        outputs.append(out)
    return outputs


def _stateful_steps(layer: nn.Module, clip: Tensor) -> Outputs:
    return [layer(slots) for slots in clip.unbind(1)]


def _forward(layer: nn.Module, *inputs: Tensor) -> Outputs:
    return layer(*inputs)


def _rollout(layer: STATM | STATMDynamics, clip: Tensor) -> Outputs:
    return layer.rollout(clip, steps=3)


def _squared_error(layer: BroadcastDecoder | MLPDecoder, slots: Tensor, target: Tensor) -> Outputs:
    total, by_channel = layer.squared_error(slots, target.detach())
    return total, by_channel


_FRAME = (3, 11, 4, 32)
_RING = (3, 5, 11, 4, 32)
_TIME_SPACE = [_FRAME, _RING, _RING, _FRAME, _FRAME, _FRAME]
_CLIP = [(2, 4, 7, 128)]
_CONVS = ["convs.0", "convs.1", "convs.2"]
_HIDDEN_LAYERS = ["layers.0", "layers.1"]
_block = partial(STATM, capacity=3)
_dynamics = partial(STATMDynamics, dim=64, heads=2, mlp_dim=96, layers=2, capacity=3, dropout=0.0)
_decoder = partial(BroadcastDecoder, dim=24, size=16, hidden=16, strides=(2, 2, 1))
# Large enough that a CPU does not leave it to plain PyTorch.
_mlp_decoder = partial(MLPDecoder, dim=24, patches=81, channels=20, hidden=(272, 272))

SUBJECTS = {
    "time_space_attention": Subject(_time_space, _TIME_SPACE),
    "time_space_attention, separate": Subject(partial(_time_space, separate=True), _TIME_SPACE),
    "time_space_attention, all slots": Subject(partial(_time_space, temporal="as"), _TIME_SPACE),
    "slot_attention": Subject(partial(slot_attention, return_masks=True), [(2, 7, 64), (2, 333, 64), (2, 333, 64)]),
    "ragged_attention": Subject(_ragged, [(23, 2, 50), (37, 2, 50), (37, 2, 50)]),
    "TimeSpaceAttention": Subject(_steps, _CLIP, partial(TimeSpaceAttention, 128, 4, capacity=3)),
    "STATM": Subject(_steps, _CLIP, _block, ["mlp.0"]),
    "STATM, inference": Subject(_steps, _CLIP, _block, differentiated=False),
    "STATM.sequence": Subject(STATM.sequence, _CLIP, _block, ["mlp.0"]),
    "STATM.rollout, inference": Subject(_rollout, _CLIP, _block, differentiated=False),
    "StatefulPredictor": Subject(_stateful_steps, _CLIP, lambda: StatefulPredictor(_block()), ["block.mlp.0"]),
    "SlotAttention": Subject(_forward, [(2, 7, 128), (2, 333, 64)], partial(SlotAttention, 128, 64, iterations=2)),
    "STATMDynamics.rollout": Subject(_rollout, _CLIP, _dynamics, ["layers.0.up", "layers.1.up"]),
    "STATMDynamics.rollout, inference": Subject(_rollout, _CLIP, _dynamics, differentiated=False),
    "BroadcastDecoder": Subject(_forward, [(2, 3, 24)], _decoder, _CONVS),
    "BroadcastDecoder.squared_error": Subject(_squared_error, [(2, 3, 24), (2, 3, 16, 16)], _decoder, _CONVS),
    "MLPDecoder": Subject(_forward, [(2, 3, 24)], _mlp_decoder, _HIDDEN_LAYERS),
    "MLPDecoder.squared_error": Subject(_squared_error, [(2, 3, 24), (2, 81, 20)], _mlp_decoder, _HIDDEN_LAYERS),
}
