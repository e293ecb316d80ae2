"""`STATMDynamics.rollout` as bare C++ calls on buffers that are allocated once. Activations have a row for each slot.

At a batch of one, the layers' own Python would take three times as long as their arithmetic.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.cpp_backend import Kernels

Call = Callable[[], None]


def _linear(
    x: Tensor, layer: Any, out: Tensor, rows: slice = slice(None), adds: bool = False, relu: bool = False
) -> Call:
    tensors = x, layer.weight[rows], layer.bias[rows], out
    return partial(_cpu.matmul, tensors, False, True, adds, relu, torch.get_num_threads())


class _Layer:
    def __init__(self, layer: Any, buffers: dict[str, Tensor], count: Tensor, slots: int, codes: Tensor | None) -> None:
        attention, dim = layer.attention, layer.attention.dim
        x, frame, normed, zeros, packed, hidden, time, space = buffers.values()
        split, by_head = 4 * dim, (len(count), slots, -1, attention.heads, attention.head_dim)
        # Position by position, so that a product writes a frame's keys and values straight into the ring.
        ring = x.new_empty(attention.capacity, len(x), 2 * dim)

        def norm(source: Tensor, by: Any) -> Call:
            tensors = source, zeros, zeros[0], by.weight, by.bias, *[None] * 4, normed
            return partial(_cpu.norm_forward, tensors, by.eps, torch.get_num_threads())

        self.remember = [
            [norm(frame, layer.norm), _linear(normed, attention.in_proj, place, slice(split, None))] for place in ring
        ]
        q, k, v, q_time = packed.view(by_head).unbind(2)
        keys, values = ring.view(len(ring), *by_head).transpose(0, 1).unbind(3)
        tables = (None, None) if codes is None else attention.age_tables(codes)
        inputs = Inputs._make((q_time, keys, values, q, k, v, *tables, count, None, None))
        outputs = [each.view(q.shape) for each in (time, space)]
        self.predict: list[Call] = [
            norm(x, layer.norm),
            _linear(normed, attention.in_proj, packed, slice(split)),
            partial(Kernels(inputs, Options(separate=True), False).forward, inputs, outputs, []),
            _linear(time, attention.time_out, x, adds=True),
            _linear(space, attention.space_out, x, adds=True),
            norm(x, layer.mlp_norm),
            _linear(normed, layer.up, hidden, relu=True),
            _linear(hidden, layer.down, x, adds=True),
        ]


@torch.no_grad()
def rollout(model: Any, clip: Tensor, steps: int, codes: Tensor | None) -> Tensor:
    batch, frames, slots, slot_dim = clip.shape
    dim, rows = model.dim, batch * slots
    widths = {"x": dim, "frame": dim, "normed": dim, "zeros": dim, "packed": 4 * dim}
    widths |= {"hidden": model.layers[0].up.out_features, "time": dim, "space": dim}
    buffers, count = (
        {name: clip.new_zeros(rows, width) for name, width in widths.items()},
        torch.zeros(batch, dtype=torch.int64),
    )
    layers = [_Layer(layer, buffers, count, slots, codes) for layer in model.layers]
    history = clip.new_empty(frames + steps, rows, slot_dim)
    history[:frames] = clip.transpose(0, 1).flatten(1, 2)
    for time, (given, following) in enumerate(pairwise(history)):
        _linear(given, model.embed, buffers["frame"])()
        count += 1
        for layer in layers:
            for call in layer.remember[time % model.capacity]:
                call()
        if time >= frames - 1:
            buffers["x"].copy_(buffers["frame"])
            for layer in layers:
                for call in layer.predict:
                    call()
            _linear(buffers["x"], model.out, following)()
    return history[frames:].unflatten(1, (batch, slots)).transpose(0, 1).contiguous()
