"""The round's arguments and its reference."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.slot import arguments
from statm_kernels.ops.slot.op import OP as ATTENTION
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.fused_op import FusedOp


class Inputs(NamedTuple):
    slots: Tensor
    features: Tensor
    slot_mask: Tensor | None
    slot_gain: Tensor
    slot_shift: Tensor
    feature_gain: Tensor
    feature_shift: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    from_input: Tensor
    input_bias: Tensor
    from_state: Tensor
    candidate_bias: Tensor

    def attention(self, queries: Tensor | None = None) -> arguments.Inputs:
        """Without `queries`, only the shapes are right."""
        if queries is None:
            queries = self.slots.new_empty(()).expand(*self.slots.shape[:2], self.key.shape[1])
        return arguments.Inputs(queries, self.features, None, self.feature_gain, self.feature_shift, self.slot_mask)


class Options(NamedTuple):
    scale: float
    epsilon: float
    epsilon_on: str
    feature_eps: float
    return_masks: bool
    slot_eps: float

    @property
    def attention(self) -> arguments.Options:
        return arguments.Options(*self[:5])


class RoundOp(FusedOp):
    name = "slot_round"
    inputs_type, options_type = Inputs, Options

    def check(self, inputs: Inputs, options: Options) -> None:
        ATTENTION.check(inputs.attention(), options.attention)

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        x, dim = inputs, inputs.slots.shape[-1]
        queries = functional.layer_norm(x.slots, [dim], x.slot_gain, x.slot_shift, options.slot_eps) @ x.query.T @ x.key
        means, *masks = ATTENTION.reference(x.attention(queries), options.attention)
        weights = x.from_input, x.from_state, x.input_bias, functional.pad(x.candidate_bias, (2 * dim, 0))
        updated = torch.gru_cell(means.flatten(0, 1) @ x.value.T, x.slots.flatten(0, 1), *weights)
        return [updated.view_as(x.slots), *masks]

    def obstacle(self, inputs: Inputs, options: Options) -> str | None:
        return ATTENTION.obstacle(inputs.attention(), options.attention)

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [
            Buffer(inputs.slots.shape, torch.float32),
            *ATTENTION.outputs(inputs.attention(), options.attention)[1:],
        ]

    def kept(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """The queries, the folded queries, the means, the updates, the GRU's two products, and what attention keeps."""
        (batch, slots, dim), (qkv, width) = inputs.slots.shape, inputs.key.shape
        rows = [Buffer((batch * slots, each), torch.float32) for each in (qkv, width, width, qkv, 3 * dim, 3 * dim)]
        return rows + ATTENTION.kept(inputs.attention(), options.attention, backend_name)


OP = RoundOp()
