"""What each op that slot attention is written in does to its terms. A rule that returns None leaves the op to torch.

Every term is a stack of matrices. `transposed` says that its last two axes are the other way round.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.adapt.deferred import Deferral, Deferred, Rule, Term, is_plain, skip_idle_dropout
from statm_kernels.adapt.slot_terms import (
    Epsilon,
    Logits,
    Norm,
    Normalised,
    Projected,
    Projection,
    Round,
    Totals,
    Weights,
)
from statm_kernels.ops.slot.op import MAX_SLOTS, MAX_WIDTH
from statm_kernels.runtime.layout_cache import autocast_dtype

_ROWS = -2
_COLUMNS = -1
_ALL = slice(None)


def _term(x: object) -> Any:
    return x.term if isinstance(x, Deferred) else None


def _is_number(x: object) -> bool:
    return isinstance(x, int | float)


def _like(x: Tensor, term: Term | None) -> Deferral:
    return Deferral(term, x.shape, x.dtype)


def _axis(x: Tensor, dim: object) -> int | None:
    """`dim` from the end, with the last two as they are in the term of `x` when that is not transposed."""
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        return None
    dim = dim % x.ndim - x.ndim
    return _ROWS + _COLUMNS - dim if dim >= _ROWS and _term(x).transposed else dim


def _matmul_dtype(x: Tensor, *others: Tensor) -> torch.dtype | None:
    """Of a matmul of these, or None if torch would refuse it."""
    autocast = autocast_dtype(x.device.type)
    dtypes = {autocast if autocast and y.dtype != torch.float64 else y.dtype for y in (x, *others)}
    return dtypes.pop() if len(dtypes) == 1 and all(y.device == x.device for y in others) else None


def _reduction_dtype(x: Tensor) -> torch.dtype:
    """Of a norm, softmax or sum, which a GPU's autocast takes in float32."""
    is_widened = x.device.type == "cuda" and autocast_dtype("cuda") and x.dtype != torch.float64
    return torch.float32 if is_widened else x.dtype


# From features to keys and values


def _layer_norm(
    x: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Deferral | None:
    term = _term(x)
    if not isinstance(term, Projected) or term.norm or term.projection or term.transposed:
        return None
    parameters = [parameter for parameter in (weight, bias) if parameter is not None]
    if tuple(normalized_shape) != x.shape[-1:] or not all(is_plain(y) and y.shape == x.shape[-1:] for y in parameters):
        return None
    if _matmul_dtype(x, *parameters) is None:
        return None
    return Deferral(replace(term, norm=Norm(weight, bias, eps)), x.shape, _reduction_dtype(x))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Deferral | None:
    term = _term(x)
    if not isinstance(term, Projected) or term.projection or term.transposed:
        return None
    if not is_plain(weight) or weight.shape[1:] != x.shape[-1:] or x.shape[-1] > MAX_WIDTH:
        return None
    # Only a norm leaves room for a bias in the weight; see `fold_projections`.
    if bias is not None and (term.norm is None or not is_plain(bias) or bias.shape != weight.shape[:1]):
        return None
    dtype = _matmul_dtype(x, weight) if bias is None else _matmul_dtype(x, weight, bias)
    if dtype is None:
        return None
    return Deferral(replace(term, projection=Projection(weight, bias)), (*x.shape[:-1], len(weight)), dtype)


def _select(x: Tensor, dim: int, index: int) -> Deferral | None:
    """One frame of a video."""
    term = _term(x)
    axis = _axis(x, dim)
    if not isinstance(term, Projected) or axis is None or axis >= _ROWS or x.ndim < 4:
        return None
    if type(index) is not int or not -x.shape[axis] <= index < x.shape[axis]:
        return None
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return Deferral(replace(term, features=term.features.frame(axis, index)), shape, x.dtype)


def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...] | None:
    return tuple(x.select(dim, index) for index in range(x.shape[dim])) if _select(x, dim, 0) else None


def _getitem(x: Tensor, index: object) -> Deferral | None:
    *leading, last = index if isinstance(index, tuple) and index else (index,)
    if not all(item is Ellipsis or (isinstance(item, slice) and item == _ALL) for item in leading):
        return None
    dim = -1 if any(item is Ellipsis for item in leading) else len(leading)
    return _channels(x, dim, last) if isinstance(last, slice) else _select(x, dim, last)


def _channels(x: Tensor, dim: int, channels: slice) -> Deferral | None:
    """The keys or the values, from a layer that projects to both."""
    term = _term(x)
    if not isinstance(term, Projected) or term.projection is None or term.transposed or _axis(x, dim) != _COLUMNS:
        return None
    weight, bias = term.projection
    projection = Projection(weight[channels], None if bias is None else bias[channels])
    return Deferral(replace(term, projection=projection), (*x.shape[:-1], len(projection.weight)), x.dtype)


def _split(x: Tensor, size: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    if type(size) is not int or size < 1 or _channels(x, dim, _ALL) is None:
        return None
    return tuple(x[..., start : start + size] for start in range(0, x.shape[-1], size))


def _chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    return _split(x, -(-x.shape[-1] // chunks), dim) if chunks > 0 else None


def _reshape(func: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Deferral | None:
    """Any op that only regroups the axes before the channels."""
    term = _term(x)
    if not isinstance(term, Projected) or term.transposed:
        return None
    like = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if like.ndim < 3 or like.shape[-1] != x.shape[-1] or like.dtype != x.dtype:
        return None
    features = term.features.reshaped((*like.shape[:-1], term.features.tensor.shape[-1]))
    return _like(like, replace(term, features=features))


# At any stage


def _transpose(x: Tensor, dim0: int, dim1: int) -> Deferral | None:
    if {_axis(x, dim0), _axis(x, dim1)} != {_ROWS, _COLUMNS}:
        return None
    term = _term(x)
    return Deferral(replace(term, transposed=not term.transposed), (*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype)


def _permute(x: Tensor, *dims: Any) -> Deferral | None:
    dims = dims[0] if len(dims) == 1 else dims
    swapped = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    return _transpose(x, -1, -2) if [dim + x.ndim if dim < 0 else dim for dim in dims] == swapped else None


def _contiguous(x: Tensor) -> Deferral:
    return _like(x, _term(x))


def _cast(x: Tensor, target: torch.dtype | Tensor = torch.float32) -> Tensor | None:
    """`float`, `to` or `type_as`, where it changes nothing."""
    if isinstance(target, Tensor):
        return x if (target.dtype, target.device) == (x.dtype, x.device) else None
    return x if target == x.dtype else None


def _detach(x: Tensor) -> Deferral:
    """Postponed, since a view of a real tensor would end the chain that the tensor is part of."""
    return Deferral(None, x.shape, x.dtype, differentiable=False)


def _multiply(x: Any, factor: Any) -> Deferral | None:
    if not isinstance(x, Deferred):
        x, factor = factor, x
    term = _term(x)
    is_scalable = isinstance(term, Logits) or (isinstance(term, Projected) and term.projection is not None)
    if is_scalable and _is_number(factor):
        return _like(x, replace(term, scale=term.scale * factor))
    if isinstance(term, Logits) and _is_learned_scale(factor, x):
        return _like(x, replace(term, queries=term.queries * factor))
    return None


def _is_learned_scale(factor: Any, x: Tensor) -> bool:
    """Whether it is one number in a tensor, which leaves `x` its shape and dtype."""
    if not is_plain(factor) or factor.numel() != 1:
        return False
    return factor.ndim == 0 or (factor.ndim <= x.ndim and factor.dtype == x.dtype)


def _divide(x: Any, divisor: Any) -> Deferral | None:
    term = _term(x)
    totals = _term(divisor)
    if isinstance(term, Weights) and isinstance(totals, Totals):
        return _over_totals(x, divisor)
    if (_is_number(divisor) and divisor != 0) or (isinstance(term, Logits) and _is_learned_scale(divisor, x)):
        return _multiply(x, 1 / divisor)
    return None


# From logits to normalised weights


def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None, *, _stacklevel: int = 3) -> Deferral | None:
    term = _term(x)
    if not isinstance(term, Logits) or _axis(x, dim) != _ROWS or dtype not in (None, _reduction_dtype(x)):
        return None
    attention = Round(term)
    dtype = _reduction_dtype(x)

    def masks() -> Tensor:
        return (attention.masks().mT if term.transposed else attention.masks()).contiguous().to(dtype)

    return Deferral(Weights(attention, 0.0, term.transposed), x.shape, dtype, compute=masks)


def _add(x: Any, epsilon: Any) -> Deferral | None:
    if not isinstance(x, Deferred):
        x, epsilon = epsilon, x
    term = _term(x)
    if not isinstance(term, Weights | Totals) or not _is_number(epsilon) or not epsilon >= 0:
        return None
    return _like(x, replace(term, epsilon=term.epsilon + epsilon))


def _sum(x: Tensor, dim: int, keepdim: bool = False) -> Deferral | None:
    term = _term(x)
    if not isinstance(term, Weights) or _axis(x, dim) != _COLUMNS or not keepdim:
        return None
    shape = list(x.shape)
    shape[dim] = 1
    return Deferral(Totals(term, 0.0, term.transposed), tuple(shape), _reduction_dtype(x))


def _over_totals(x: Tensor, divisor: Tensor) -> Deferral | None:
    weights: Weights = _term(x)
    totals: Totals = _term(divisor)
    summed = totals.weights
    if summed.round is not weights.round or summed.epsilon != weights.epsilon:
        return None
    if totals.transposed != weights.transposed or (weights.epsilon and totals.epsilon):
        return None
    epsilon = Epsilon(totals.epsilon, "total") if totals.epsilon else Epsilon(weights.epsilon, "weights")
    return Deferral(Normalised(weights.round, epsilon, weights.transposed), x.shape, divisor.dtype)


def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None) -> Tensor | None:
    """`functional.normalize` clamps each total to `eps`, which changes nothing if epsilon alone adds up to that."""
    term = _term(x)
    if not isinstance(term, Weights) or p != 1 or out is not None or _axis(x, dim) != _COLUMNS:
        return None
    return x / x.sum(dim, keepdim=True) if term.epsilon * x.shape[dim] >= eps else None


# The two matmuls


class _Operand(NamedTuple):
    """One side of a batched matmul."""

    tensor: Tensor
    summed: int  # the axis that is summed over: _ROWS or _COLUMNS
    is_first: bool  # whether its other axis gives the result's rows


def _matmul(left: Tensor, right: Tensor) -> Deferral | Tensor | None:
    return _contract(_Operand(left, _COLUMNS, is_first=True), _Operand(right, _ROWS, is_first=False))


def _einsum(equation: str, left: Tensor, right: Tensor) -> Deferral | Tensor | None:
    axes = _matmul_axes(equation, left.ndim)
    if axes is None:
        return None
    left_summed, right_summed, left_is_first = axes
    return _contract(_Operand(left, left_summed, left_is_first), _Operand(right, right_summed, not left_is_first))


@functools.cache
def _matmul_axes(equation: str, ndim: int) -> tuple[int, int, bool] | None:
    """If it is a batched matmul: the axis of each operand that is summed, and whether the left one gives the rows."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    batch = output[:-2]
    letters = batch.removeprefix("...") + "".join({*left[-2:], *right[-2:]})
    if left[:-2] != batch or right[:-2] != batch or not letters.isalpha() or len(set(letters)) != len(letters):
        return None
    shared = {*left[-2:]} & {*right[-2:]}
    kept = {*left[-2:]} ^ {*right[-2:]}
    if len(shared) != 1 or len(kept) != 2 or kept != {*output[-2:]} or ("..." not in batch and len(left) != ndim):
        return None
    summed = shared.pop()
    return left[-2:].index(summed) - 2, right[-2:].index(summed) - 2, output[-2] in left[-2:]


def _contract(first: _Operand, second: _Operand) -> Deferral | Tensor | None:
    projected, other = (first, second) if isinstance(_term(first.tensor), Projected) else (second, first)
    x = projected.tensor
    y = other.tensor
    term = _term(x)
    if not isinstance(term, Projected) or term.projection is None or not isinstance(y, Tensor):
        return None
    if x.ndim != y.ndim or x.shape[:-2] != y.shape[:-2] or x.shape[projected.summed] != y.shape[other.summed]:
        return None
    dtype = _matmul_dtype(x, y)
    if dtype is None:
        return None
    if _axis(x, projected.summed) == _COLUMNS and is_plain(y):
        return _logits(term, y if other.summed == _COLUMNS else y.mT, projected.is_first, dtype)
    weights = _term(y)
    if isinstance(weights, Normalised) and _axis(x, projected.summed) == _ROWS and _axis(y, other.summed) == _COLUMNS:
        return _weighted_mean(weights, term, projected.is_first)
    return None


def _logits(keys: Projected, queries: Tensor, transposed: bool, dtype: torch.dtype) -> Deferral | None:
    slots = queries.shape[-2]
    positions = keys.features.tensor.shape[-2]
    if not 0 < slots <= MAX_SLOTS:
        return None
    matrix = (positions, slots) if transposed else (slots, positions)
    return Deferral(Logits(keys, queries, keys.scale, transposed), (*queries.shape[:-2], *matrix), dtype)


def _weighted_mean(weights: Normalised, values: Projected, transposed: bool) -> Tensor | None:
    keys = weights.round.logits.keys
    if keys.features is not values.features or not _are_same_norm(keys.norm, values.norm):
        return None
    updates = weights.round.mean(values, weights.epsilon)
    return updates.mT.contiguous() if transposed else updates


def _are_same_norm(first: Norm | None, second: Norm | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.weight is second.weight and first.bias is second.bias and first.eps == second.eps


def _spellings(*names: str) -> list[Callable]:
    """The functions and methods of these names."""
    return [getattr(owner, name) for owner in (torch, Tensor) for name in names if hasattr(owner, name)]


RULES: dict[Callable, Rule] = {
    functional.layer_norm: _layer_norm,
    functional.linear: _linear,
    Tensor.__getitem__: _getitem,
    **dict.fromkeys(_spellings("select"), _select),
    **dict.fromkeys(_spellings("unbind"), _unbind),
    **dict.fromkeys(_spellings("split"), _split),
    **dict.fromkeys(_spellings("chunk"), _chunk),
    **{func: functools.partial(_reshape, func) for func in _spellings("view", "reshape", "flatten", "unflatten")},
    **dict.fromkeys(_spellings("transpose"), _transpose),
    **dict.fromkeys(_spellings("permute"), _permute),
    Tensor.mT.__get__: lambda x: _transpose(x, -1, -2),  # type: ignore[attr-defined]
    Tensor.contiguous: _contiguous,
    **dict.fromkeys([Tensor.float, Tensor.to, Tensor.type_as], _cast),
    **dict.fromkeys(_spellings("detach"), _detach),
    functional.dropout: skip_idle_dropout,
    **dict.fromkeys(_spellings("mul", "__mul__", "__rmul__"), _multiply),
    **dict.fromkeys(_spellings("div", "true_divide", "__truediv__"), _divide),
    **dict.fromkeys([functional.softmax, *_spellings("softmax")], _softmax),
    **dict.fromkeys(_spellings("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(_spellings("sum"), _sum),
    functional.normalize: _normalize,
    **dict.fromkeys(_spellings("matmul", "bmm", "__matmul__"), _matmul),
    torch.einsum: _einsum,
}
