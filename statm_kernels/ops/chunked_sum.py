"""A loss that is a sum over chunks of rows, in the memory of one chunk.

Each chunk's gradients are computed straight after its loss, so its activations never wait for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from statm_kernels.ops.fused_op import any_needs_grad
from statm_kernels.ops.layout_cache import is_transformed

# From a chunk's number, its rows and the shared tensors to the terms of its loss.
Terms = Callable[[int, Tensor, Sequence[Tensor]], Tensor]


def chunked_sum(terms: Terms, rows: Tensor, sizes: list[int], shared: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The sum of all terms, and each term's own sum, which has no gradient.

    Only `rows` and `shared` get gradients. They can be differentiated once.
    """
    if any_needs_grad([rows, *shared]) and not (torch.compiler.is_compiling() or is_transformed()):
        return _ChunkedSum.apply(terms, sizes, rows, *shared)
    sums = torch.stack([terms(number, chunk, shared) for number, chunk in enumerate(rows.split(sizes))]).sum(0)
    return sums.sum(), sums.detach()


class _ChunkedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Terms, sizes: list[int], rows: Tensor, *shared: Tensor) -> tuple[Tensor, Tensor]:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in shared]
        trained = [leaf for leaf in leaves if leaf.requires_grad]
        totals = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in trained]
        row_grads: list[Tensor] = []
        found = []
        # An enclosing checkpoint's hooks must not see these short-lived graphs.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            for number, chunk in enumerate(rows.detach().split(sizes)):
                values = terms(number, chunk.requires_grad_(rows.requires_grad), leaves)
                wanted = [*trained, chunk] if rows.requires_grad else trained
                with torch._C._DisableAutocast():
                    grads = torch.autograd.grad(values.sum(), wanted, materialize_grads=True)
                if trained:
                    torch._foreach_add_(totals, grads[: len(trained)])
                row_grads += grads[len(trained) :]
                found.append(values.detach())
        sums = torch.stack(found).sum(0)
        ctx.save_for_backward(*([torch.cat(row_grads)] if row_grads else []), *totals)
        ctx.mark_non_differentiable(sums)
        return sums.sum(), sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple:
        grads = (d_total * grad for grad in ctx.saved_tensors)
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)
