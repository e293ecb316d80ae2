"""The round as C++ calls, with no autograd between them. Activations have a row for each slot."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels import _cpu
from statm_kernels.ops.linear.cpp_backend import input_grad, linear, weight_grad
from statm_kernels.ops.slot import cpp_backend as attention
from statm_kernels.ops.slot_round.arguments import Inputs, Options
from statm_kernels.ops.slot_round.op import OP
from statm_kernels.runtime import compat
from statm_kernels.runtime.layout_cache import Tensors


class _Saved(NamedTuple):
    queries: Tensor
    folded_queries: Tensor  # times the key projection
    means: Tensor  # of the features
    updates: Tensor  # the means, through the value projection
    input_gates: Tensor  # the GRU's projection of the updates
    state_gates: Tensor  # and of the slots
    attention: Tensor


class Kernels:
    """The kernels of `RoundOp`; see `runtime.op.Kernels`."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        batch, slots, dim = inputs.slots.shape
        self._dim = dim
        self._normed_state = options.normed_state
        self._eps = options.slot_eps
        self._by_sample = (batch, slots, inputs.key.shape[1])
        self._attention = attention.Kernels(inputs.attention(), options.attention, training)
        # The forward pass needs these buffers even when nothing is saved.
        self._allocators = [buffer.allocator(inputs.slots.device) for buffer in OP.saved(inputs, options, "cpp")]

    def forward(self, tensors: Tensors, outputs: list[Tensor], buffers: list[Tensor]) -> None:
        inputs = Inputs._make(tensors)
        saved = _Saved._make(buffers or [allocate() for allocate in self._allocators])
        new_slots, *masks = outputs
        slots = inputs.slots.reshape(-1, self._dim)
        normed, _, _ = self._norm(slots, inputs)
        state = normed if self._normed_state else slots

        linear(normed, inputs.query, inputs.query_bias, out=saved.queries)
        input_grad(saved.queries, inputs.key, out=saved.folded_queries)  # queries @ key
        attention_inputs = inputs.attention(saved.folded_queries.view(self._by_sample))
        self._attention.forward(attention_inputs, [saved.means.view(self._by_sample), *masks], [saved.attention])
        linear(saved.means, inputs.value, out=saved.updates)

        linear(saved.updates, inputs.from_input, inputs.input_bias, out=saved.input_gates)
        linear(state, inputs.from_state, out=saved.state_gates)
        gru_inputs = (state, saved.input_gates, saved.state_gates, inputs.candidate_bias)
        _cpu.gru_forward((*gru_inputs, new_slots.view_as(state)), torch.get_num_threads())

    def backward(
        self, tensors: Tensors, buffers: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        inputs = Inputs._make(tensors)
        saved = _Saved._make(buffers)
        grads = Inputs._make(grad_inputs)
        grad_new_slots, *grad_masks = grad_outputs
        slots = inputs.slots.reshape(-1, self._dim)
        normed, mean, inverse_std = self._norm(slots, inputs)
        state = normed if self._normed_state else slots
        grad_state = grads.slots.view_as(state)

        # The GRU
        grad_input_gates = torch.empty_like(saved.input_gates)
        grad_state_gates = torch.empty_like(saved.state_gates)
        gru_inputs = (state, saved.input_gates, saved.state_gates, inputs.candidate_bias)
        gru_grads = (grad_new_slots.view_as(state), grad_state, grad_input_gates, grad_state_gates)
        _cpu.gru_backward((*gru_inputs, *gru_grads), torch.get_num_threads())
        torch.sum(grad_input_gates, 0, out=grads.input_bias)
        torch.sum(grad_state_gates[:, 2 * self._dim :], 0, out=grads.candidate_bias)
        weight_grad(grad_state_gates, state, out=grads.from_state)
        input_grad(grad_state_gates, inputs.from_state, accumulate_into=grad_state)
        grad_updates = _linear_backward(grad_input_gates, saved.updates, inputs.from_input, grads.from_input)

        # Attention, between the value and the key projection
        grad_means = _linear_backward(grad_updates, saved.means, inputs.value, grads.value)
        grad_folded = torch.empty_like(saved.folded_queries)
        self._attention.backward(
            inputs.attention(saved.folded_queries.view(self._by_sample)),
            [saved.attention],
            [grad_means.view(self._by_sample), *grad_masks],
            grads.attention(grad_folded.view(self._by_sample)),
        )
        weight_grad(saved.queries, grad_folded, out=grads.key)
        grad_queries = linear(grad_folded, inputs.key)

        # The query projection and the slots' norm
        if grads.query_bias is not None:
            torch.sum(grad_queries, 0, out=grads.query_bias)
        grad_normed = _linear_backward(grad_queries, normed, inputs.query, grads.query)
        if self._normed_state:  # the GRU's gradient also goes through the norm
            grad_normed += grad_state
            grad_state.zero_()
        grad_through_norm, *grad_affine = torch.ops.aten.native_layer_norm_backward.default(
            grad_normed,
            slots,
            [self._dim],
            mean,
            inverse_std,
            inputs.slot_norm_weight,
            inputs.slot_norm_bias,
            [True] * 3,
        )
        grad_state += grad_through_norm
        compat.foreach_copy_([grads.slot_norm_weight, grads.slot_norm_bias], grad_affine)

    def _norm(self, slots: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        return torch.native_layer_norm(slots, [self._dim], inputs.slot_norm_weight, inputs.slot_norm_bias, self._eps)


def _linear_backward(grad_output: Tensor, x: Tensor, weight: Tensor, grad_weight: Tensor) -> Tensor:
    """Fill `grad_weight`, and return the gradient of `x`."""
    weight_grad(grad_output, x, out=grad_weight)
    return input_grad(grad_output, weight)
