"""The folded mixture, chunk by chunk, as one node of autograd."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from statm_kernels.ops.mlp_mixture.chunk_passes import ChunkPasses, Saved, runs_own_matmuls
from statm_kernels.ops.mlp_mixture.chunks import Chunk, split
from statm_kernels.ops.mlp_mixture.folded import Folded, mix_folded
from statm_kernels.ops.mlp_mixture.totals import Totals
from statm_kernels.runtime import compat, paths
from statm_kernels.runtime.op import any_needs_grad, beyond_kernels


class _Call(NamedTuple):
    chunks: list[Chunk]
    masks_dtype: torch.dtype
    with_features: bool
    kept_layers: int | None  # how many of `Folded.hidden` wait for the backward pass; None if there is none
    hooked: bool  # whether saved-tensor hooks have to see those layers


def mix_chunked(folded: Folded, masks_dtype: torch.dtype, with_features: bool, short_lived: bool) -> tuple[Tensor, ...]:
    """What `mix_folded` gives.

    Args:
        short_lived: whether the backward pass follows at once, so that saving memory until then would gain nothing.
    """
    tensors = folded.flatten()
    kept_layers = None
    if any_needs_grad(tensors):
        # Our matmuls are fast enough to spend a sixth more on keeping half as much. With torch's, speed comes first.
        recomputes_last = not short_lived and runs_own_matmuls(folded)
        kept_layers = max(0, len(folded.hidden) - recomputes_last)
    chunks = split(folded, keeps_hidden=kept_layers is not None)
    hooked = not short_lived and compat.may_have_saved_tensor_hooks()
    return MlpMixture.apply(_Call(chunks, masks_dtype, with_features, kept_layers, hooked), *tensors)


class _Context(Protocol):
    """Autograd's `ctx`, with what `MlpMixture` puts on it."""

    call: _Call
    hidden: list[list[Tensor]]  # of each chunk
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class MlpMixture(torch.autograd.Function):
    """Takes `Folded.flatten()`. It saves those tensors, and after them each chunk's `Saved`.

    Autograd would hold saved hidden layers to the end of the backward pass, beside their gradients. So they are kept on
    `ctx`, and freed one by one, unless saved-tensor hooks (a checkpoint's, for one) have to see them.
    """

    @staticmethod
    def forward(ctx: _Context, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        folded = Folded.unflatten(tensors)
        frames, slots, _ = folded.slot_terms.shape
        patches = len(folded.position_terms)
        channels = len(folded.output_weight)
        masks = folded.slot_terms.new_empty(frames, slots, patches, dtype=call.masks_dtype)
        features = folded.slot_terms.new_empty(frames, patches, channels) if call.with_features else None

        kept: list[Tensor | None] = []
        ctx.hidden = []
        with compat.autocast_disabled():
            passes = ChunkPasses(folded)
            with paths.if_watched("mlp_mixture", passes.matmuls.backend_name):
                for chunk in call.chunks:
                    saved = passes.forward(chunk, masks, features, call.kept_layers or 0)
                    if call.kept_layers is not None:
                        kept += [saved.masks, saved.mixed, *(saved.hidden if call.hooked else [])]
                        ctx.hidden.append([] if call.hooked else saved.hidden)
        ctx.call = call
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        return (masks,) if features is None else (masks, features)

    @staticmethod
    def backward(
        ctx: _Context, grad_masks: Tensor | None, grad_features: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        _, *needed = ctx.needs_input_grad
        if grad_masks is None and grad_features is None:
            return (None,) * len(ctx.needs_input_grad)
        saved_tensors = ctx.saved_tensors
        tensors = saved_tensors[: len(needed)]
        kept = saved_tensors[len(needed) :]
        hidden_by_chunk = ctx.hidden
        ctx.hidden = [[] for _ in hidden_by_chunk]  # a second pass, after `retain_graph`, computes them again
        with compat.autocast_disabled():
            if beyond_kernels([grad_masks, grad_features]):
                return None, *_differentiable_grads(ctx.call, tensors, [grad_masks, grad_features])
            chunks = ctx.call.chunks
            totals = Totals(tensors, needed, len(chunks))
            passes = ChunkPasses(Folded.unflatten(tensors))
            with paths.if_watched("mlp_mixture_backward", passes.matmuls.backend_name):
                for chunk, saved in zip(chunks, _by_chunk(kept, hidden_by_chunk), strict=True):
                    passes.backward(chunk, saved, grad_masks, grad_features, totals)
        return None, *totals.results()


def _by_chunk(kept: Sequence[Tensor], hidden_by_chunk: list[list[Tensor]]) -> Iterator[Saved]:
    size = len(kept) // len(hidden_by_chunk)
    for index, hidden in enumerate(hidden_by_chunk):
        masks, mixed, *hooked_hidden = kept[index * size : (index + 1) * size]
        yield Saved(masks, mixed, hooked_hidden or hidden)


def _differentiable_grads(
    call: _Call, tensors: Sequence[Tensor], grad_outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients from a second forward pass in torch's own ops, for `create_graph` and for vmap."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that a tensor passed in two roles gets each role's gradient once.
        aliases = [x.view_as(x) for x in tensors]
        outputs = mix_folded(Folded.unflatten(aliases), call.masks_dtype, call.with_features)
    reached = [index for index, out in enumerate(outputs) if out.requires_grad and grad_outputs[index] is not None]
    grads = torch.autograd.grad(
        [outputs[index] for index in reached],
        [x for x in aliases if x.requires_grad],
        [grad_outputs[index] for index in reached],
        create_graph=create_graph,
        materialize_grads=True,
    )
    remaining = iter(grads)
    return [next(remaining) if x.requires_grad else None for x in aliases]
