"""The temporal branch that `add_memory` puts beside a predictor:

    predicted = predictor(slots) + out(attention of each slot over its own past)

Its weights are parameters of the predictor itself. A new child module would be run by a predictor that runs its
children, as `nn.Sequential` does.
"""

import copy
import inspect
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.clip_state import Clip, ClipState
from statm_kernels.layers.wrapped_method import has_method, wrap_method
from statm_kernels.ops.linear.op import linear
from statm_kernels.ops.time_space import time_space_attention
from statm_kernels.runtime import compat, paths

WEIGHT_NAMES = ("memory_qkv_weight", "memory_qkv_bias", "memory_out_weight", "memory_out_bias")


def initial_weights(dim: int, like: Tensor) -> dict[str, Tensor]:
    """A branch that adds zero, with the dtype and device of `like`.

    It has a generator of its own, so the model's random stream goes on as it would have, and all ranks agree.
    """
    random = torch.Generator().manual_seed(0)
    qkv_weight = torch.randn(3 * dim, dim, generator=random, device="cpu") * dim**-0.5
    weights = (qkv_weight.to(like), like.new_zeros(3 * dim), like.new_zeros(dim, dim), like.new_zeros(dim))
    return dict(zip(WEIGHT_NAMES, weights, strict=True))


class MemoryBranch:
    """The branch's settings, and the code that runs around the predictor's methods. Arguments are `add_memory`'s."""

    def __init__(
        self, predictor: nn.Module, dim: int, heads: int, capacity: int | None, output: int | str | None
    ) -> None:
        self.predictor = predictor
        self.dim = dim
        self.heads = heads
        self.capacity = capacity
        self.output = output
        self.clips = ClipState()
        # The name of the slots, for a model that passes them by keyword.
        self._slots_name = next(iter(inspect.signature(predictor.forward).parameters), "")

    def install(self, like: Tensor) -> None:
        """Add the weights, with the dtype and device of `like`, and wrap the predictor."""
        predictor = self.predictor
        for name, weight in initial_weights(self.dim, like).items():
            predictor.register_parameter(name, nn.Parameter(weight))
        vars(predictor).update(memory_branch=self, memory_clips=self.clips)  # `stream` looks for the latter
        wrap_method(predictor, "forward", self.predict)
        # A predictor with a state of its own is told where its clips start, even within one call of the model.
        if has_method(predictor, "reset"):
            wrap_method(predictor, "reset", self.reset_with)

    def predict(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The predictor's result, with the branch added to its slots."""
        slots = args[0] if args else kwargs.get(self._slots_name)
        if not isinstance(slots, Tensor) or slots.ndim != 3:
            got = list(slots.shape) if isinstance(slots, Tensor) else type(slots).__name__
            raise ValueError(f"add_memory needs one frame's slots, [B, N, D], as the first argument; got {got}")
        if slots.shape[2] != self.dim:
            raise ValueError(
                f"the memory was built for slots of size {self.dim}; pass dim={slots.shape[2]} to add_memory"
            )
        clip = self._clip()
        result = forward(*args, **kwargs)
        if isinstance(result, Tensor):
            return self._add_branch(result, slots, clip)
        key = _key_of_slots(result, slots) if self.output is None else self.output
        return _replaced(result, key, self._add_branch(result[key], slots, clip))

    def reset_with(self, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The predictor's own `reset`, which also empties the memory."""
        if clip := self.clips.current:
            clip.reset()
        return reset(*args, **kwargs)

    def _clip(self) -> Clip:
        if self.clips.current is None and self._adds_zero():
            # Whichever clip this frame belongs to, the result is the same.
            self.clips.expect_no_replay()
            return Clip(within_call=True)
        return self.clips.expect_current()

    def _adds_zero(self) -> bool:
        if compat.is_exporting():
            return False
        return not self._weight("memory_out_weight").any()

    def _weight(self, name: str) -> Tensor:
        return getattr(self.predictor, name)

    def _add_branch(self, predicted: Tensor, slots: Tensor, clip: Clip) -> Tensor:
        if predicted.shape != slots.shape:
            raise ValueError(
                f"add_memory needs a predictor that returns slots of the shape that it takes, {list(slots.shape)}; "
                f"got {list(predicted.shape)}"
            )
        paths.note(self.predictor, "memory branch")
        qkv_weight, qkv_bias, out_weight, out_bias = map(self._weight, WEIGHT_NAMES)
        memory = clip.begin_frame(slots, self.predictor.training, self.capacity)
        # The norm has no weight and bias, since the projection after it can learn the same.
        qkv = linear(functional.layer_norm(slots, [self.dim]), qkv_weight, qkv_bias)
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(-3)
        memory = memory.append(k, v, compact=True)
        ring = memory.stored()
        attended = time_space_attention(q, ring.keys, ring.values, None, None, None, count=ring.counts)
        result = predicted + linear(attended.flatten(2), out_weight, out_bias).to(predicted.dtype)
        clip.end_frame(memory, result)
        return result


def _key_of_slots(result: Any, slots: Tensor) -> int | str:
    """Where in a predictor's tuple, list or dict the predicted slots are."""

    def fits(x: object) -> bool:
        return isinstance(x, Tensor) and x.shape == slots.shape

    if isinstance(result, tuple | list):
        if result and fits(result[0]):
            return 0
        keys: list[Any] = [index for index, x in enumerate(result) if fits(x)]
    elif isinstance(result, MutableMapping):
        keys = [key for key, x in result.items() if fits(x)]
    else:
        raise TypeError(
            f"add_memory needs a tensor, tuple, list or dict from the predictor, got {type(result).__name__}"
        )
    if len(keys) != 1:
        raise ValueError(
            f"{len(keys)} of the predictor's results have the shape of its slots, {list(slots.shape)}; "
            "name the prediction by add_memory's output argument"
        )
    return keys[0]


def _replaced(result: Any, key: int | str, value: Tensor) -> Any:
    """A copy of a tuple, named tuple, list or dict, with one item changed."""
    if isinstance(result, tuple):
        items: Any = list(result)
        items[key] = value
        return type(result)(*items) if hasattr(result, "_fields") else tuple(items)
    result = result.copy() if type(result) in (dict, list) else copy.copy(result)
    result[key] = value
    return result
