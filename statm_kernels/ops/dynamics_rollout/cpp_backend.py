"""The rollout as a list of C++ calls on buffers that are allocated once. Activations have a row for each slot."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels import _cpu
from statm_kernels.ops.dynamics_rollout.arguments import Inputs, LayerOptions, LayerWeights, Options
from statm_kernels.ops.linear.cpp_backend import linear, prepared_linear
from statm_kernels.ops.time_space import arguments as attention
from statm_kernels.ops.time_space import cpp_backend as attention_backend
from statm_kernels.runtime.layout_cache import Tensors

Call = Callable[[], None]


class _Activations(NamedTuple):
    """Buffers that all layers share."""

    x: Tensor  # the residual stream
    frame: Tensor  # the newest frame, embedded
    normed: Tensor
    zeros: Tensor
    time: Tensor
    space: Tensor
    packed: Tensor  # q, k, v and q_time
    hidden: Tensor
    counts: Tensor  # [B], the frames written


class _Layer:
    """A layer's calls: `remember[position]` writes the frame into its ring, and `predict` updates `x`."""

    def __init__(
        self, weights: LayerWeights, options: LayerOptions, codes: Tensor | None, capacity: int, buffers: _Activations
    ) -> None:
        rows, dim = buffers.x.shape
        batch = len(buffers.counts)
        by_head = (batch, rows // batch, -1, options.heads, dim // options.heads)
        step_weight, memory_weight = weights.in_weight.split(4 * dim)
        step_bias, memory_bias = weights.in_bias.split(4 * dim)

        # Position by position, so that a matmul writes a frame's keys and values straight into the ring.
        ring = buffers.x.new_empty(capacity, rows, 2 * dim)
        norm_frame = _prepared_norm(buffers.frame, weights.norm_weight, weights.norm_bias, options.norm_eps, buffers)
        self.remember = [
            [norm_frame, prepared_linear(buffers.normed, memory_weight, memory_bias, entry)] for entry in ring
        ]

        q, k, v, q_time = buffers.packed.view(by_head).unbind(2)
        keys, values = ring.view(capacity, *by_head).transpose(0, 1).unbind(3)
        age_keys, age_values = None, None
        if codes is not None:
            age_keys, age_values = _ages(codes, memory_weight, memory_bias).view(capacity, *by_head[2:]).unbind(1)
        inputs = attention.Inputs(q_time, keys, values, q, k, v, age_keys, age_values, buffers.counts)
        outputs = [buffers.time.view(q.shape), buffers.space.view(q.shape)]
        kernels = attention_backend.Kernels(inputs, attention.Options(separate=True), training=False)
        x = buffers.x
        self.predict: list[Call] = [
            _prepared_norm(x, weights.norm_weight, weights.norm_bias, options.norm_eps, buffers),
            prepared_linear(buffers.normed, step_weight, step_bias, buffers.packed),
            partial(kernels.forward, inputs, outputs, []),
            prepared_linear(buffers.time, weights.time_weight, weights.time_bias, x, accumulate=True),
            prepared_linear(buffers.space, weights.space_weight, weights.space_bias, x, accumulate=True),
            _prepared_norm(x, weights.mlp_norm_weight, weights.mlp_norm_bias, options.mlp_norm_eps, buffers),
            prepared_linear(buffers.normed, weights.up_weight, weights.up_bias, buffers.hidden, relu=True),
            prepared_linear(buffers.hidden, weights.down_weight, weights.down_bias, x, accumulate=True),
        ]


def _ages(codes: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """What each age adds to a key and a value, [capacity, 2 dim], rounded as in a step of the layers themselves."""
    projected = linear(functional.pad(codes, (0, 0, 0, 1)), weight, bias)
    return projected[:-1] - projected[-1]


def _prepared_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, buffers: _Activations) -> Call:
    """A layer norm into `buffers.normed`, by the block's kernel, which first adds a residual branch: here zeros."""
    branch = (buffers.zeros, buffers.zeros[0], weight, bias)
    no_second_branch = (None, None, None, None)
    tensors = (x, *branch, *no_second_branch, buffers.normed)
    return partial(_cpu.norm_forward, tensors, eps, torch.get_num_threads())


class Kernels:
    """The kernels of `RolloutOp`; see `runtime.op.Kernels`. There is no backward pass."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._options = options

    @torch.no_grad()
    def forward(self, tensors: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        inputs = Inputs(*(x.float() if x is not None and x.is_floating_point() else x for x in tensors))
        ends = inputs.ends
        steps, capacity, layer_options, _ = self._options
        batch, frames, slots, slot_dim = ends.clip.shape
        buffers = _allocate(inputs)
        layers = [
            _Layer(weights, options, ends.codes, capacity, buffers)
            for weights, options in zip(inputs.layers, layer_options, strict=True)
        ]

        history = ends.clip.new_empty(frames + steps, batch * slots, slot_dim)
        history[:frames] = ends.clip.transpose(0, 1).flatten(1, 2)
        for time, (current, following) in enumerate(pairwise(history)):
            prepared_linear(current, ends.embed_weight, ends.embed_bias, buffers.frame)()
            buffers.counts.add_(1)
            for layer in layers:
                for call in layer.remember[time % capacity]:
                    call()
            if time >= frames - 1:
                buffers.x.copy_(buffers.frame)
                for layer in layers:
                    for call in layer.predict:
                        call()
                prepared_linear(buffers.x, ends.out_weight, ends.out_bias, following)()

        (predicted,) = outputs
        predicted.copy_(history[frames:].unflatten(1, (batch, slots)).transpose(0, 1))


def _allocate(inputs: Inputs) -> _Activations:
    clip = inputs.ends.clip
    batch, _, slots, _ = clip.shape
    mlp_dim, dim = inputs.layers[0].up_weight.shape
    zeros = partial(clip.new_zeros, batch * slots)
    return _Activations(
        x=zeros(dim),
        frame=zeros(dim),
        normed=zeros(dim),
        zeros=zeros(dim),
        time=zeros(dim),
        space=zeros(dim),
        packed=zeros(4 * dim),
        hidden=zeros(mlp_dim),
        counts=clip.new_zeros(batch, dtype=torch.int64),
    )
