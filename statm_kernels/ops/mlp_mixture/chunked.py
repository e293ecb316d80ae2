"""The folded mixture, chunk by chunk, as one node of autograd."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from statm_kernels.ops.mlp_mixture.chunk_passes import ChunkPasses, Saved
from statm_kernels.ops.mlp_mixture.chunks import Chunk
from statm_kernels.ops.mlp_mixture.folded import Folded, mix_folded
from statm_kernels.runtime import compat, paths
from statm_kernels.runtime.op import any_needs_grad, beyond_kernels


class _Call(NamedTuple):
    chunks: list[Chunk]
    masks_dtype: torch.dtype
    with_features: bool
    training: bool


def mix_chunked(
    folded: Folded, chunks: list[Chunk], masks_dtype: torch.dtype, with_features: bool
) -> tuple[Tensor, ...]:
    """What `mix_folded` gives."""
    tensors = folded.flatten()
    return MlpMixture.apply(_Call(chunks, masks_dtype, with_features, any_needs_grad(tensors)), *tensors)


class _Context(Protocol):
    """Autograd's `ctx`, with what `MlpMixture` puts on it."""

    call: _Call
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class MlpMixture(torch.autograd.Function):
    """Takes `Folded.flatten()`. It saves those tensors, and after them each chunk's `Saved`."""

    @staticmethod
    def forward(ctx: _Context, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        folded = Folded.unflatten(tensors)
        frames, slots, _ = folded.slot_terms.shape
        patches = len(folded.position_terms)
        channels = len(folded.output.weight)
        masks = folded.slot_terms.new_empty(frames, slots, patches, dtype=call.masks_dtype)
        features = folded.slot_terms.new_empty(frames, patches, channels) if call.with_features else None

        kept: list[Tensor | None] = []
        with compat.autocast_disabled():
            passes = ChunkPasses(folded)
            with paths.if_watched("mlp_mixture", passes.matmuls.backend_name):
                for chunk in call.chunks:
                    saved = passes.forward(chunk, masks, features, call.training)
                    if call.training:
                        kept += [saved.masks, saved.mixed, *saved.hidden]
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
        with compat.autocast_disabled():
            if beyond_kernels([grad_masks, grad_features]):
                return None, *_differentiable_grads(ctx.call, tensors, [grad_masks, grad_features])
            totals = [_zero_total(x, wanted) for x, wanted in zip(tensors, needed, strict=True)]
            passes = ChunkPasses(Folded.unflatten(tensors))
            chunks = ctx.call.chunks
            with paths.if_watched("mlp_mixture_backward", passes.matmuls.backend_name):
                for chunk, saved in zip(chunks, _by_chunk(kept, len(chunks)), strict=True):
                    passes.backward(chunk, saved, grad_masks, grad_features, Folded.unflatten(totals))
        return None, *(total if wanted else None for total, wanted in zip(totals, needed, strict=True))


def _zero_total(x: Tensor, wanted: bool) -> Tensor:
    """Where the chunks' gradients of `x` add up, in float32 at least. It is empty if they are not wanted."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.new_zeros(x.shape, dtype=dtype) if wanted else x.new_empty(0)


def _by_chunk(kept: Sequence[Tensor], chunk_count: int) -> list[Saved]:
    size = len(kept) // chunk_count
    groups = (kept[start : start + size] for start in range(0, len(kept), size))
    return [Saved(masks, mixed, hidden) for masks, mixed, *hidden in groups]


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
