"""The stages of slot attention as terms for deferred tensors, and the kernel call in which they end.

Shapes: N slots, P positions, C feature size, E size of the queries. All tensors share their leading axes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from statm_kernels.adapt.deferred import Term
from statm_kernels.layers.folded_projections import FoldedProjections, fold_projections
from statm_kernels.ops.linear.op import linear
from statm_kernels.ops.slot.op import slot_attention
from statm_kernels.runtime.layout_cache import autocast_dtype

T = TypeVar("T")


class Epsilon(NamedTuple):
    """As `slot_attention` takes it."""

    size: float = 0.0
    on: str = "weights"


class Workload(NamedTuple):
    """The sizes that decide whether folding pays."""

    queries: int  # slots times rounds, on one set of features
    feature_dim: int
    key_dim: int


@dataclass
class Rounds:
    """What the rounds of one call share. The first two are guesses, and a wrong one costs only time."""

    needs_masks: bool
    epsilon: Epsilon
    count: int = 0  # of the rounds that ended in the kernel
    workload: Workload | None = None  # of the last of them


class Norm(NamedTuple):
    """A layer norm over C."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float


class Projection(NamedTuple):
    """A linear layer from C to E."""

    weight: Tensor
    bias: Tensor | None


@dataclass(eq=False)
class Features:
    """Real features, [..., P, C]. Keys and values that come from the same object can be folded together."""

    tensor: Tensor
    rounds: Rounds
    queries: int = 0  # that have attended so far
    # Frames of a video share this, and so their folded weights.
    weights: dict[Hashable, Any] = field(default_factory=dict)
    _views: dict[Hashable, Any] = field(default_factory=dict)

    def frame(self, dim: int, index: int) -> "Features":
        """All are taken at once, since the backward pass of each `select` would fill a whole video."""
        return _cached(self._views, dim, lambda: [self._with(x) for x in self.tensor.unbind(dim)])[index]

    def reshaped(self, shape: tuple[int, ...]) -> "Features":
        if shape == self.tensor.shape:
            return self
        return _cached(self._views, shape, lambda: self._with(self.tensor.reshape(shape)))

    def for_kernel(self) -> Tensor:
        """[B, P, C], cast once and not in every round."""
        return _cached(self._views, "kernel", lambda: _autocast(_with_one_batch_axis(self.tensor)))

    def _with(self, tensor: Tensor) -> "Features":
        return Features(tensor, self.rounds, weights=self.weights)


@dataclass(frozen=True, eq=False)
class Projected(Term):
    """`scale * projection(norm(features))`, [..., P, E], or as much of that as has been applied."""

    description = "features, keys or values"
    usable_without_grad = True

    features: Features
    norm: Norm | None = None
    projection: Projection | None = None
    scale: float = 1.0
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Logits(Term):
    """`scale * queries @ keys.mT`, [..., N, P]."""

    description = "logits"

    keys: Projected
    queries: Tensor
    scale: float
    transposed: bool


class Round:
    """One softmax over slots. Its masks and its weighted mean come from one call of the kernel where possible."""

    def __init__(self, logits: Logits) -> None:
        self.logits = logits
        self._masks: Tensor | None = None
        self._early_means: dict[Epsilon, Tensor] = {}

    def masks(self) -> Tensor:
        """The softmax, [..., N, P]."""
        keys = self.logits.keys
        rounds = keys.features.rounds
        if self._masks is None:
            rounds.needs_masks = True
            self._early_means[rounds.epsilon] = self._attend(_folded(keys, keys), rounds.epsilon)
        assert self._masks is not None
        return self._masks

    def mean(self, values: Projected, epsilon: Epsilon) -> Tensor:
        """The weighted mean of `values`, [..., N, E]."""
        keys = self.logits.keys
        folded = _folded(keys, values)
        # Biases change the features that the kernel averages.
        means = None if has_bias(keys) or has_bias(values) else self._early_means.get(epsilon)
        if means is None:
            means = self._attend(folded, epsilon)
        features = keys.features
        slots, key_dim = self.logits.queries.shape[-2:]
        features.queries += slots
        features.rounds.count += 1
        features.rounds.epsilon = epsilon
        features.rounds.workload = Workload(features.queries, features.tensor.shape[-1], key_dim)
        updates = linear(means, folded.value)
        return updates if values.scale == 1 else updates * values.scale

    def _attend(self, folded: "_Folded", epsilon: Epsilon) -> Tensor:
        """The weighted mean of the features, [..., N, C]."""
        keys = self.logits.keys
        queries = self.logits.queries @ folded.key
        return_masks = keys.features.rounds.needs_masks and self._masks is None
        attended = slot_attention(
            _with_one_batch_axis(queries),
            keys.features.for_kernel(),
            scale=self.logits.scale,
            epsilon=epsilon.size,
            epsilon_on=epsilon.on,
            norm_weight=folded.norm_weight,
            norm_bias=folded.norm_bias,
            norm_eps=0.0 if keys.norm is None else keys.norm.eps,
            return_masks=return_masks,
        )
        means, masks = attended if return_masks else (attended, None)
        if masks is not None:
            self._masks = _with_leading_axes(masks, queries)
        return _with_leading_axes(means, queries)


@dataclass(frozen=True, eq=False)
class Weights(Term):
    """The softmax over slots plus `epsilon`, [..., N, P]."""

    description = "attention weights"

    round: Round
    epsilon: float
    transposed: bool


@dataclass(frozen=True, eq=False)
class Totals(Term):
    """Each slot's sum of `weights` plus `epsilon`, [..., N, 1]."""

    description = "sums of attention weights"

    weights: Weights
    epsilon: float
    transposed: bool


@dataclass(frozen=True, eq=False)
class Normalised(Term):
    """Weights over their totals, [..., N, P]."""

    description = "normalised attention weights"

    round: Round
    epsilon: Epsilon
    transposed: bool


class _Folded(NamedTuple):
    """`FoldedProjections`, for features that may have no norm."""

    norm_weight: Tensor | None
    norm_bias: Tensor | None
    key: Tensor
    value: Tensor


def has_bias(x: Projected) -> bool:
    """Whether its projection has one."""
    return x.projection is not None and x.projection.bias is not None


def _folded(keys: Projected, values: Projected) -> _Folded:
    norm = keys.norm
    key = keys.projection
    value = values.projection
    assert key is not None
    assert value is not None

    def fold() -> tuple[_Folded, object]:
        parts: FoldedProjections | _Folded
        parts = _Folded(None, None, key.weight, value.weight) if norm is None else fold_projections(norm, key, value)
        folded = _Folded(parts.norm_weight, parts.norm_bias, _autocast(parts.key), _autocast(parts.value))
        return folded, (norm, key, value)  # held, so that no other object gets their ids

    return _cached(keys.features.weights, (id(norm), id(key), id(value)), fold)[0]


def _cached(cache: dict[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
    """What was made under `no_grad`, as in the first rounds of implicit differentiation, has no graph."""
    key = (key, torch.is_grad_enabled())
    if key not in cache:
        cache[key] = make()
    return cache[key]


def _autocast(x: Tensor) -> Tensor:
    """Autocast's own cache would keep a cast that was made under `no_grad`."""
    dtype = autocast_dtype(x.device.type)
    return x.to(dtype) if dtype is not None and x.dtype == torch.float32 else x


def _with_one_batch_axis(x: Tensor) -> Tensor:
    return x if x.ndim == 3 else x.flatten(0, -3)


def _with_leading_axes(x: Tensor, like: Tensor) -> Tensor:
    return x if like.ndim == 3 else x.unflatten(0, like.shape[:-2])
