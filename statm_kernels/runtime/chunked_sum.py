"""A loss that is a sum over chunks of rows, in the memory of one chunk.

Each chunk's gradients are computed straight after its loss, so its activations never wait for the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.op import any_needs_grad

# From a chunk's number, its rows and the shared tensors to the terms of its loss.
Terms = Callable[[int, Tensor, Sequence[Tensor]], Tensor]


def chunked_sum(
    terms: Terms, rows: Tensor, sizes: list[int], shared: Sequence[Tensor], *, repeatable: bool
) -> tuple[Tensor, Tensor]:
    """The sum of all terms, and each term's own sum, which has no gradient.

    Args:
        terms: of one chunk. It must depend on no tensor that needs a gradient, besides its arguments.
        rows: split into chunks of `sizes`.
        shared: what every chunk needs, such as weights.
        repeatable: whether `terms` draws no random numbers. A second derivative runs it again, and otherwise raises.
    """
    traced = torch.compiler.is_compiling() or compat.is_transformed()
    if any_needs_grad([rows, *shared]) and not traced and backend.shortcuts_allowed():
        return _ChunkedSum.apply(terms, sizes, repeatable, rows, *shared)
    sums = _sums(terms, rows, sizes, shared)
    return sums.sum(), sums.detach()


def _sums(terms: Terms, rows: Tensor, sizes: list[int], shared: Sequence[Tensor]) -> Tensor:
    return torch.stack([terms(number, chunk, shared) for number, chunk in enumerate(rows.split(sizes))]).sum(0)


class _Context(Protocol):
    """Autograd's `ctx`, with what `_ChunkedSum` puts on it."""

    terms: Terms | None  # None if they cannot be repeated
    sizes: list[int]
    input_count: int  # of the saved tensors; the gradients follow
    autocast_dtype: torch.dtype | None
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class _ChunkedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, terms: Terms, sizes: list[int], repeatable: bool, rows: Tensor, *shared: Tensor
    ) -> tuple[Tensor, Tensor]:
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in shared]
        trained = [leaf for leaf in leaves if leaf.requires_grad]
        shared_grads = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in trained]
        chunk_grads: list[Tensor] = []
        chunk_terms = []
        # An enclosing checkpoint's hooks must not see these short-lived graphs.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
            for number, chunk in enumerate(rows.detach().split(sizes)):
                values = terms(number, chunk.requires_grad_(rows.requires_grad), leaves)
                differentiated = [*trained, chunk] if rows.requires_grad else trained
                with compat.autocast_disabled():
                    grads = torch.autograd.grad(values.sum(), differentiated, materialize_grads=True)
                if trained:
                    compat.foreach_add_(shared_grads, grads[: len(trained)])
                chunk_grads += grads[len(trained) :]
                chunk_terms.append(values.detach())
        sums = torch.stack(chunk_terms).sum(0)

        inputs = [rows, *shared] if repeatable else []
        row_grads = [torch.cat(chunk_grads)] if chunk_grads else []
        ctx.save_for_backward(*inputs, *row_grads, *shared_grads)
        ctx.terms = terms if repeatable else None
        ctx.sizes = sizes
        ctx.input_count = len(inputs)
        ctx.autocast_dtype = autocast_dtype(rows.device.type)
        ctx.mark_non_differentiable(sums)
        return sums.sum(), sums

    @staticmethod
    def backward(ctx: _Context, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = _differentiable_grads(ctx, saved[: ctx.input_count], grad_total)
        else:
            grads = (grad_total * grad for grad in saved[ctx.input_count :])
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


def _differentiable_grads(ctx: _Context, inputs: Sequence[Tensor], grad_total: Tensor) -> Iterator[Tensor]:
    """The gradients of those `inputs` that need one, from a second forward pass that keeps its whole graph."""
    if ctx.terms is None:
        raise NotImplementedError(
            "this loss is differentiated a few frames at a time, and has no second derivatives (create_graph=True); "
            'compute it under use_backend("reference")'
        )
    # Aliases, so that a tensor passed in two roles gets each role's gradient once.
    rows, *shared = (x.view_as(x) for x in inputs)
    with torch.autocast(rows.device.type, ctx.autocast_dtype, enabled=ctx.autocast_dtype is not None):
        total = _sums(ctx.terms, rows, ctx.sizes, shared).sum()
    differentiated = [x for x in (rows, *shared) if x.requires_grad]
    return iter(torch.autograd.grad(total, differentiated, grad_total, create_graph=True, materialize_grads=True))
