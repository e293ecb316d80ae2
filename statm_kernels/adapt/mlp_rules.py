"""Follows a host's own code from its slots to `mlp_mixture`, op by op; see `deferred/`.

The chain is: tile the slots, add positions, linear layers with ReLUs between, split off one channel, softmax that over
slots, weigh the other channels with it, and sum over slots. Reshapes may come anywhere. The kernel runs at the softmax.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.adapt.deferred import Deferral, Deferred, Rule, Term, is_plain, rectify_in_place
from statm_kernels.adapt.mlp_terms import Activations, Masks, Mixture, Network, Slots, Weighted
from statm_kernels.ops.mlp_mixture.op import mlp_mixture
from statm_kernels.runtime.layout_cache import autocast_dtype

TermT = TypeVar("TermT", bound=Term)


def _term(x: object, kind: type[TermT]) -> TermT | None:
    return x.term if isinstance(x, Deferred) and isinstance(x.term, kind) else None


def _shape_after(func: Callable, x: Tensor, *args: Any, **kwargs: Any) -> torch.Size | None:
    """None if the op does more than view or repeat `x`."""
    if any(isinstance(value, Tensor | torch.dtype) for value in (*args, *kwargs.values())):
        return None
    return func(torch.empty(x.shape, device="meta"), *args, **kwargs).shape


# Before the positions


def _on_slots(func: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Deferred | None:
    """Run `func` at once on slots that are not tiled yet. The result is slots too."""
    slots = _term(x, Slots)
    if slots is None or slots.value.shape != x.shape or kwargs.get("inplace"):
        return None
    assert isinstance(x, Deferred)
    value = func(slots.value, *args, **kwargs)
    return x.node.scope.leaf(value, Slots(value, slots.progress))


def _tile(func: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Deferral | None:
    slots = _term(x, Slots)
    shape = _shape_after(func, x, *args, **kwargs)
    if slots is None or shape is None or len(shape) != x.ndim or shape == x.shape:
        return None
    is_broadcast = all(before in (1, after) for before, after in zip(x.shape, shape, strict=True))
    return Deferral(slots, shape, x.dtype) if is_broadcast else None


def _add(x: Tensor, positions: Tensor) -> Deferral | None:
    if isinstance(positions, Deferred):
        x, positions = positions, x
    slots = _term(x, Slots)
    if slots is None or not is_plain(positions) or not 2 <= positions.ndim <= x.ndim:
        return None
    position_shape = (1,) * (x.ndim - positions.ndim) + positions.shape
    # The slots have the leading axes to themselves, and the positions the others but the last.
    split = next((axis for axis, size in enumerate(position_shape) if size != 1), x.ndim - 1)
    dim = x.shape[-1]
    shape = (*x.shape[:split], *position_shape[split:-1], dim)
    is_outer_sum = slots.value.shape == (*x.shape[:split], *[1] * (x.ndim - 1 - split), dim)
    fits = position_shape[-1] == dim and all(size in (1, total) for size, total in zip(x.shape, shape, strict=True))
    if not (is_outer_sum and fits and split < x.ndim - 1 and positions.device == x.device):
        return None
    slots.progress.has_positions = True
    network = Network(slots.value.reshape(-1, dim), positions.reshape(-1, dim), slots.progress)
    return Deferral(Activations(network, range(dim)), shape, torch.promote_types(x.dtype, positions.dtype))


# The layers


def _whole_network(x: Tensor) -> Network | None:
    """The network whose output `x` is, with all its channels on the last axis."""
    term = _term(x, Activations)
    return term.network if term and len(term.channels) == term.network.width == x.shape[-1] else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Deferral | Deferred | None:
    network = _whole_network(x)
    if network is None:
        return _on_slots(functional.linear, x, weight, bias)
    if network.weights and not network.is_rectified:
        return None
    if not is_plain(weight) or weight.shape[1:] != x.shape[-1:]:
        return None
    if bias is not None and not (is_plain(bias) and bias.shape == weight.shape[:1]):
        return None
    dtype = x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device.type) or x.dtype
    weights, biases = (*network.weights, weight), (*network.biases, bias)
    longer = replace(network, weights=weights, biases=biases, is_rectified=False, has_views=False)
    return Deferral(Activations(longer, range(len(weight))), (*x.shape[:-1], len(weight)), dtype)


def _relu(x: Tensor, inplace: bool = False) -> Deferral | Tensor | None:
    network = _whole_network(x)
    if network is None:
        return _on_slots(functional.relu, x, inplace=inplace)
    if not network.weights or (inplace and network.has_views):
        return None
    rectified_network = replace(network, is_rectified=True, has_views=False)
    rectified = Deferral(Activations(rectified_network, range(network.width)), x.shape, x.dtype)
    assert isinstance(x, Deferred)
    return rectify_in_place(x, rectified) if inplace else rectified


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor | None:
    if p == 0 or not training:
        return x
    return _on_slots(functional.dropout, x, p, inplace=inplace)


# Views


def _reshape(func: Callable, x: Tensor, *args: Any, **kwargs: Any) -> Deferral | Deferred | None:
    """Any op that keeps the values in their order."""
    if (untiled := _on_slots(func, x, *args, **kwargs)) is not None:
        return untiled
    shape = _shape_after(func, x, *args, **kwargs)
    if not isinstance(x, Deferred) or not shape:
        return None
    term = x.term
    if isinstance(term, Masks):
        value = func(term.value, *args, **kwargs)
        return x.node.scope.leaf(value, Masks(value, term.mixture))
    if isinstance(term, Slots):
        if shape[-2:] != x.shape[-2:] or term.value.shape[:-2] != x.shape[:-2]:
            return None
        value = term.value.reshape(*shape[:-2], *term.value.shape[-2:])
        return Deferral(Slots(value, term.progress), shape, x.dtype)
    if isinstance(term, Activations):
        if len(term.channels) not in (1, shape[-1]):
            return None
        term.network.has_views = True
        return Deferral(term, shape, x.dtype)
    return Deferral(term, shape, x.dtype) if shape[-1] == x.shape[-1] else None


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Deferral | None:
    network = _whole_network(x)
    if network is None or dim not in (-1, x.ndim - 1) or not 0 <= start < start + length <= network.width:
        return None
    network.has_views = True
    return Deferral(Activations(network, range(start, start + length)), (*x.shape[:-1], length), x.dtype)


def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...] | None:
    network = _whole_network(x)
    if network is None or dim not in (-1, x.ndim - 1):
        return None
    if isinstance(sizes, int):
        sizes = [min(sizes, network.width - start) for start in range(0, network.width, sizes)]
    if sum(sizes) != network.width:
        return None
    return tuple(x.narrow(-1, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True))


def _getitem(x: Tensor, index: Any) -> Deferral | Tensor | None:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return None
    if _term(x, Slots) is not None and (untiled := _on_slots(Tensor.__getitem__, x, index)) is not None:
        return untiled
    shape = _shape_after(Tensor.__getitem__, x, index)
    if shape is not None and shape.numel() == x.shape.numel():
        return _reshape(Tensor.__getitem__, x, index)

    *leading, last = parts
    keeps_leading_axes = all(part is ... or part == slice(None) for part in leading)
    if _whole_network(x) is None or not (keeps_leading_axes and (... in leading or len(parts) == x.ndim)):
        return None
    if isinstance(last, int):
        return x.narrow(-1, last % x.shape[-1], 1).squeeze(-1)
    channels = range(*last.indices(x.shape[-1]))
    return x.narrow(-1, channels.start, len(channels)) if channels.step == 1 else None


# The mixture


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None, *, _stacklevel: int = 3) -> Deferred | None:
    logits = _term(x, Activations)
    if logits is None or len(logits.channels) != 1 or dtype is not None or not -x.ndim <= dim < x.ndim:
        return None
    assert isinstance(x, Deferred)
    network = logits.network
    (logit,) = logits.channels
    is_over_slots = math.prod(x.shape[dim % x.ndim + 1 :]) == len(network.positions)
    is_mlp = len(network.weights) > 1 and not network.is_rectified and network.width > 1
    # A value that the host has seen may carry a gradient hook, which the kernel would pass by.
    is_unseen = not any(isinstance(step.term, Slots | Activations) for step in x.node.scope.computed)
    if not (is_over_slots and is_mlp and is_unseen and logit in (0, network.width - 1)):
        return None

    weights, biases = list(network.weights), list(network.biases)
    feature_channels = range(network.width - 1)
    if logit == 0:  # the kernel takes it last
        feature_channels = range(1, network.width)
        weights[-1] = weights[-1].roll(-1, dims=0)
        biases[-1] = None if biases[-1] is None else biases[-1].roll(-1, dims=0)
    slots = network.slots.unflatten(0, (-1, x.shape[dim]))
    masks, features = mlp_mixture(slots, network.positions, weights, biases)
    network.progress.has_masks = True
    network.progress.hidden_width = max(len(weight) for weight in weights[:-1])
    masks = masks.contiguous().view(x.shape)
    return x.node.scope.leaf(masks, Masks(masks, Mixture(network, feature_channels, x.shape[dim], features)))


def _mul(x: Tensor, y: Tensor) -> Deferral | None:
    if _term(x, Masks) is not None:
        x, y = y, x
    features, masks = _term(x, Activations), _term(y, Masks)
    if features is None or masks is None or y.shape != (*x.shape[:-1], 1) or x.shape[-1] != len(features.channels):
        return None
    mixture = masks.mixture
    if features.network is not mixture.network or features.channels != mixture.feature_channels:
        return None
    return Deferral(Weighted(mixture), x.shape, torch.promote_types(x.dtype, y.dtype))


def _sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor | None:
    weighted = _term(x, Weighted)
    if weighted is None or not -x.ndim <= dim < x.ndim:
        return None
    mixture = weighted.mixture
    dim %= x.ndim
    is_over_slots = x.shape[dim] == mixture.slot_count and math.prod(x.shape[:dim]) == len(mixture.features)
    if not is_over_slots or dim == x.ndim - 1 or mixture.network.progress.is_mixed:  # two sums would share memory
        return None
    mixture.network.progress.is_mixed = True
    features = mixture.features.contiguous().view(*x.shape[:dim], *x.shape[dim + 1 :])
    return features.unsqueeze(dim) if keepdim else features


_RESHAPES = (
    *(Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.unflatten, Tensor.squeeze, Tensor.unsqueeze),
    *(torch.reshape, torch.flatten, torch.unflatten, torch.squeeze, torch.unsqueeze, Tensor.contiguous),
)
_TILINGS = (Tensor.expand, Tensor.repeat, Tensor.tile, Tensor.broadcast_to, torch.tile, torch.broadcast_to)

RULES: dict[Callable, Rule] = {
    **{func: partial(_on_slots, func) for func in (functional.layer_norm, functional.gelu, Tensor.float)},
    **{func: partial(_tile, func) for func in _TILINGS},
    **{func: partial(_reshape, func) for func in _RESHAPES},
    **dict.fromkeys((Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add), _add),
    functional.linear: _linear,
    **dict.fromkeys((functional.relu, Tensor.relu, torch.relu), _relu),
    **dict.fromkeys((Tensor.relu_, torch.relu_), partial(_relu, inplace=True)),
    functional.dropout: _dropout,
    **dict.fromkeys((Tensor.narrow, torch.narrow), _narrow),
    **dict.fromkeys((Tensor.split, torch.split), _split),
    Tensor.__getitem__: _getitem,
    **dict.fromkeys((functional.softmax, Tensor.softmax, torch.softmax), _softmax),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul), _mul),
    **dict.fromkeys((Tensor.sum, torch.sum), _sum),
}
