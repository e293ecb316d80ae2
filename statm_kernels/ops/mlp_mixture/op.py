"""`mlp_mixture`, its masks alone, and a loss on it: the arithmetic of `MLPDecoder`, on plain tensors.

Shapes: F frames, N slots, D slot size, P patches, C channels.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.mlp_mixture.chunked import mix_chunked
from statm_kernels.ops.mlp_mixture.chunks import split
from statm_kernels.ops.mlp_mixture.folded import Folded, fold, mix_folded
from statm_kernels.ops.mlp_mixture.reference import mlp_mixture_reference
from statm_kernels.runtime import backend, compat
from statm_kernels.runtime.chunked_sum import chunked_sum
from statm_kernels.runtime.layout_cache import autocast_dtype
from statm_kernels.runtime.op import any_needs_grad

# From the features of some frames, [F, P, C], and which frames those are, to the terms of their loss.
LossTerms = Callable[[Tensor, slice], Tensor]

# On a CPU, plain PyTorch is as fast if all hidden layers are narrower than this, or if it multiplies less often.
MIN_CPU_WIDTH = 64
_MIN_CPU_MULTIPLICATIONS = 1 << 25


def is_too_small(slots: Tensor, position: Tensor, weights: Sequence[Tensor]) -> bool:
    """Whether a call would gain nothing over `mlp_mixture_reference`. A backend that was chosen by name insists."""
    if not slots.is_cpu or backend.requested != "auto" or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    rows = slots.shape[:-1].numel() * len(position)
    is_narrow = all(len(weight) < MIN_CPU_WIDTH for weight in weights[:-1])
    return is_narrow or rows * sum(weight.numel() for weight in weights) < _MIN_CPU_MULTIPLICATIONS


def mlp_mixture(
    slots: Tensor, position: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The masks, [F, N, P], and the features, [F, P, C], as `mlp_mixture_reference` defines them.

    Args:
        slots: [F, N, D].
        position: [P, D].
        weights, biases: of two or more linear layers. The last has C + 1 outputs, of which the last is the logit.
    """
    if not backend.shortcuts_allowed():
        layers = [partial(functional.linear, weight=w, bias=b) for w, b in zip(weights, biases, strict=True)]
        return mlp_mixture_reference(slots, position, layers)
    masks, features = _mix(fold(slots, position, weights, biases), with_features=True)
    return masks, features.to(masks.dtype)


def mlp_mixture_masks(
    slots: Tensor, position: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> Tensor:
    """The masks of `mlp_mixture` alone. It is always folded, as `mlp_mixture_loss` is."""
    (masks,) = _mix(fold(slots, position, weights, biases), with_features=False)
    return masks


def mlp_mixture_loss(
    slots: Tensor, position: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], terms: LossTerms
) -> tuple[Tensor, Tensor]:
    """A loss on the features of `mlp_mixture`: the sum of all `terms`, and each one's sum, which has no gradient.

    A few frames at a time are decoded and differentiated, so nothing is kept for long and no matmul runs twice.
    """
    folded = fold(slots, position, weights, biases)
    # Float16 gradients are in range only under the loss scale, which does not arrive before the backward pass.
    needs_loss_scale = folded.slot_terms.dtype == torch.float16 and any_needs_grad(folded.flatten())
    groups = _frame_groups(folded) if _can_chunk(folded) and not needs_loss_scale else []
    # On a GPU, a single group would only cost launches.
    if not groups or (len(groups) == 1 and not slots.is_cpu):
        _, features = _mix(folded, with_features=True)
        sums = terms(features, slice(None))
        return sums.sum(), sums.detach()

    def group_terms(index: int, slot_terms: Tensor, shared: Sequence[Tensor]) -> Tensor:
        _, features = _mix(Folded.unflatten([slot_terms, *shared]), with_features=True, short_lived=True)
        return terms(features, groups[index])

    slot_terms, *shared = folded.flatten()
    sizes = [frames.stop - frames.start for frames in groups]
    return chunked_sum(group_terms, slot_terms, sizes, shared, repeatable=True)


def _mix(folded: Folded, with_features: bool, short_lived: bool = False) -> tuple[Tensor, ...]:
    if not _can_chunk(folded):
        return mix_folded(folded, _masks_dtype(folded), with_features)
    return mix_chunked(folded, _masks_dtype(folded), with_features, short_lived)


def _frame_groups(folded: Folded) -> list[slice]:
    """The frames that a loss decodes together: those of a chunk, or the one that several chunks share."""
    return [chunk.frames for chunk in split(folded, keeps_hidden=False) if chunk.patches.start == 0]


def _can_chunk(folded: Folded) -> bool:
    """Whether this is an eager call with something to compute. A traced graph must not depend on the batch size."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.is_transformed():
        return False
    return all(x.numel() > 0 for x in folded.flatten())


def _masks_dtype(folded: Folded) -> torch.dtype:
    """That of the reference's softmax, which autocast runs in float32 on a GPU."""
    terms = folded.slot_terms
    if terms.is_cpu or autocast_dtype(terms.device.type) is None:
        return terms.dtype
    return torch.promote_types(terms.dtype, torch.float32)
