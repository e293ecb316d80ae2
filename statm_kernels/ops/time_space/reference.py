"""Time-space attention in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.runtime.dropout import dropout

# Dropout numbers the keys of the two branches alternately.
_TIME, _SPACE = 0, 1


def time_space_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """The temporal and the spatial branch, or their sum."""
    batch, slots = inputs.query.shape[:2]
    shown = inputs.query.new_ones(batch, slots, dtype=torch.bool) if inputs.slot_mask is None else inputs.slot_mask
    branches = []
    if inputs.q_time is not None and inputs.keys is not None and inputs.values is not None:
        keys, values, written = _read_ring(inputs.keys, inputs.values, inputs)
        if options.temporal == "cs":  # each slot has keys of its own: its past
            keys = keys.transpose(1, 2)
            values = values.transpose(1, 2)
            visible = written[:, None]
        else:  # all slots share all keys
            keys = keys.flatten(1, 2)[:, None]
            values = values.flatten(1, 2)[:, None]
            visible = (written[:, :, None] & shown[:, None]).flatten(1)[:, None]
        branches.append(_attend(inputs.q_time, keys, values, visible, _TIME, inputs.seed, options))
    if inputs.q is not None and inputs.k is not None and inputs.v is not None:
        visible = shown[:, None]
        if options.window:
            row = torch.arange(slots, device=shown.device)
            visible = visible & (row <= row[:, None]) & (row > row[:, None] - options.window)
        branches.append(_attend(inputs.q, inputs.k[:, None], inputs.v[:, None], visible, _SPACE, inputs.seed, options))
    if options.separate or len(branches) == 1:
        return branches
    time, space = branches
    return [time + space]


def _read_ring(keys: Tensor, values: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """The ring with its age tables added, and which of its [B, L] positions hold a frame."""
    batch, length = keys.shape[:2]
    count = torch.full((batch,), length, device=keys.device) if inputs.counts is None else inputs.counts
    position = torch.arange(length, device=keys.device)
    age = (count[:, None] - 1 - position) % length
    if inputs.age_keys is not None:
        keys = keys + inputs.age_keys[age][:, :, None]
    if inputs.age_values is not None:
        values = values + inputs.age_values[age][:, :, None]
    return keys, values, position < count[:, None]


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, branch: int, seed: Tensor | None, options: Options
) -> Tensor:
    """q is [B, N, H, E]; keys and values [B, N or 1, M, H, E]; visible [B, N or 1, M]."""
    # Selected, not multiplied by zero: hidden entries may hold NaN.
    keys, values = (torch.where(visible[..., None, None], x, 0) for x in (keys, values))
    logits = torch.einsum("bnhe,bnmhe->bnhm", q, keys) * options.scale_for(q.shape[-1])
    # With nothing visible the softmax stays finite, and averages zeros.
    hidden = ~visible & visible.any(-1, keepdim=True)
    weights = logits.masked_fill(hidden[:, :, None], -torch.inf).softmax(-1)
    if seed is not None:
        columns = 2 * torch.arange(weights.shape[-1], device=q.device) + branch
        weights = dropout(weights, options.dropout_p, seed, columns)
    return torch.einsum("bnhm,bnmhe->bnhe", weights, values)
