"""The round as C++ calls, with no autograd between them. Activations have a row for each slot."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.linear.cpp_backend import input_grad, linear, weight_grad
from statm_kernels.ops.slot import cpp_backend as attention
from statm_kernels.ops.slot_round.op import OP, Inputs, Options
from statm_kernels.runtime.layout_cache import Tensors


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._attention = attention.Kernels(inputs.attention(), options.attention, training)
        self._eps, self._dim = options.slot_eps, inputs.slots.shape[-1]
        self._by_sample = (*inputs.slots.shape[:2], inputs.key.shape[1])
        self._unkept = [buffer.allocator(inputs.slots.device) for buffer in OP.kept(inputs, options, "cpp")]

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        x, shape = Inputs._make(inputs), self._by_sample
        queries, folded, means, updates, given, held, totals = kept or [allocate() for allocate in self._unkept]
        state = x.slots.reshape(-1, self._dim)
        linear(self._norm(state, x)[0], x.query, out=queries)
        input_grad(queries, x.key, out=folded)
        self._attention.forward(x.attention(folded.view(shape)), [means.view(shape), *outputs[1:]], [totals])
        linear(linear(means, x.value, out=updates), x.from_input, x.input_bias, out=given)
        linear(state, x.from_state, out=held)
        _cpu.gru_forward((state, given, held, x.candidate_bias, outputs[0].view_as(state)), torch.get_num_threads())

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        x, d, shape = Inputs._make(inputs), Inputs._make(input_grads), self._by_sample
        queries, folded, means, updates, given, held, totals = kept
        state = x.slots.reshape(-1, self._dim)
        d_given, d_held, d_state = torch.empty_like(given), torch.empty_like(held), d.slots.view_as(state)
        gates = (state, given, held, x.candidate_bias, output_grads[0].view_as(state))
        _cpu.gru_backward((*gates, d_state, d_given, d_held), torch.get_num_threads())
        torch.sum(d_given, 0, out=d.input_bias)
        torch.sum(d_held[:, 2 * self._dim :], 0, out=d.candidate_bias)
        weight_grad(d_held, state, out=d.from_state)
        input_grad(d_held, x.from_state, d_state)
        d_updates = _through(d_given, updates, x.from_input, d.from_input)
        d_means, d_folded = _through(d_updates, means, x.value, d.value), torch.empty_like(folded)
        self._attention.backward(
            x.attention(folded.view(shape)),
            [totals],
            [d_means.view(shape), *output_grads[1:]],
            d.attention(d_folded.view(shape)),
        )
        weight_grad(queries, d_folded, out=d.key)
        normed, *statistics = self._norm(state, x)
        d_normed = _through(linear(d_folded, x.key), normed, x.query, d.query)
        through_norm, *affine = torch.ops.aten.native_layer_norm_backward.default(
            d_normed, state, [self._dim], *statistics, x.slot_gain, x.slot_shift, [True] * 3
        )
        d_state += through_norm
        torch._foreach_copy_([d.slot_gain, d.slot_shift], affine)

    def _norm(self, state: Tensor, x: Inputs) -> Any:
        return torch.native_layer_norm(state, [self._dim], x.slot_gain, x.slot_shift, self._eps)


def _through(d_out: Tensor, x: Tensor, weight: Tensor, d_weight: Tensor) -> Tensor:
    """A linear layer's backward pass."""
    weight_grad(d_out, x, out=d_weight)
    return input_grad(d_out, weight)
