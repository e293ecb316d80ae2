"""Ragged attention in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor

from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.runtime.dropout import dropout


def ragged_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """Groups are batched with those whose sizes round up to the same powers of two. So it reads the offsets."""
    q, k, v, _, _, seed = inputs
    q_starts, q_sizes = _groups("q", inputs.q_offsets, q)
    k_starts, k_sizes = _groups("k", inputs.k_offsets, k)
    sizes = torch.stack([q_sizes, k_sizes], dim=1)
    next_powers_of_two = 2 ** (sizes - 1).double().frexp().exponent
    has_both = (sizes > 0).all(dim=1)
    padded_sizes = torch.where(has_both[:, None], next_powers_of_two, 0)
    heads = torch.arange(q.shape[1], device=q.device)
    # Without any group the result is zeros, and still has gradients.
    out = torch.zeros_like(q) + sum(x[:0].sum() for x in (q, k, v))
    for shape in padded_sizes[has_both].unique(dim=0):
        query_count, key_count = shape.tolist()
        chosen = (padded_sizes == shape).all(dim=1)
        rows, real_rows = _rows(q_starts[chosen], q_sizes[chosen], query_count)
        columns, real_columns = _rows(k_starts[chosen], k_sizes[chosen], key_count)
        logits = torch.einsum("gqhe,gkhe->gqhk", q[rows], k[columns]) * options.scale_for(q.shape[2])
        weights = logits.masked_fill(~real_columns[:, None, None], -torch.inf).softmax(dim=3)
        if options.dropout_p and seed is not None:
            row_numbers = rows[:, :, None, None] * len(heads) + heads[:, None]
            weights = dropout(weights, options.dropout_p, seed, 2 * columns[:, None, None], row_numbers)
        attended = torch.einsum("gqhk,gkhe->gqhe", weights, v[columns])
        out = out.index_put([rows[real_rows]], attended[real_rows])
    return [out]


def _groups(name: str, offsets: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's first row, and its number of rows."""
    sizes = offsets.diff().long()
    if offsets[0] != 0 or offsets[-1] != len(x) or (sizes < 0).any():
        raise ValueError(f"{name}_offsets must rise from 0 to the number of rows")
    return offsets[:-1].long(), sizes


def _rows(starts: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` rows of each group, its last one being repeated; and which of them are not repeats."""
    steps = torch.arange(count, device=starts.device)
    return starts[:, None] + steps.minimum(sizes[:, None] - 1), steps < sizes[:, None]
