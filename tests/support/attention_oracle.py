"""The attention layer as the paper writes it: past slots in a list, stacked and projected again at every step."""

import torch
from torch.nn import functional

# `in_proj` stacks six projections: q, k and v of the space branch, then those of the time branch.
SPACE_START = 0
TIME_START = 3


def multi_head(layer, start, out_proj, queries, entries):
    """Attend from queries [..., Q, D] to entries [..., M, D], with the three projections from `start` on."""
    weights = layer.in_proj.weight.chunk(6)[start:]
    biases = [None] * 3 if layer.in_proj.bias is None else layer.in_proj.bias.chunk(6)[start:]
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (layer.heads, -1)).transpose(-2, -3)
        for x, weight, bias in zip((queries, entries, entries), weights, biases, strict=False)
    )
    attention = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
    return out_proj((attention @ v).transpose(-2, -3).flatten(-2))


def attend(layer, slots, past, age_codes=None):
    """The layer's output for `slots`. `past` lists the frames so far, oldest first and `slots` last."""
    past = torch.stack(past[-(layer.capacity or len(past)) :], 1)
    if age_codes is not None:
        past = past + age_codes[: past.shape[1]].flip(0)[:, None]
    if layer.temporal == "cs":
        time = multi_head(layer, TIME_START, layer.time_out, slots[:, :, None], past.transpose(1, 2)).squeeze(2)
    else:
        time = multi_head(layer, TIME_START, layer.time_out, slots, past.flatten(1, 2))
    return time + multi_head(layer, SPACE_START, layer.space_out, slots, slots)
