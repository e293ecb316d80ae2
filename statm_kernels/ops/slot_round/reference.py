"""A round in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.slot.reference import slot_reference
from statm_kernels.ops.slot_round.arguments import Inputs, Options


def round_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """The new slots, and the masks if they are asked for.

    The features are never projected: the key projection is folded into the queries, and the value projection is
    applied to each slot's mean.
    """
    dim = inputs.slots.shape[-1]
    normed = functional.layer_norm(
        inputs.slots, [dim], inputs.slot_norm_weight, inputs.slot_norm_bias, options.slot_eps
    )
    folded_queries = functional.linear(normed, inputs.query, inputs.query_bias) @ inputs.key
    means, *masks = slot_reference(inputs.attention(folded_queries), options.attention)
    updates = means.flatten(0, 1) @ inputs.value.T
    state_bias = functional.pad(inputs.candidate_bias, (2 * dim, 0))
    state = (normed if options.normed_state else inputs.slots).flatten(0, 1)
    updated = torch.gru_cell(updates, state, inputs.from_input, inputs.from_state, inputs.input_bias, state_bias)
    return [updated.view_as(inputs.slots), *masks]
