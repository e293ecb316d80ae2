"""Weight gradients for all the steps of a clip at once.

Step by step they would be a third of a backward pass's launches, each tiny. So a step only notes the factors of its
weight gradients on a tape. The steps depend on the weights through one autograd node, which therefore runs after all
of them, and multiplies the notes out.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from statm_kernels.runtime.fused_op import bare_apply

Multiply = Callable[[Sequence[Tensor]], list[Tensor]]


def cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch. The tensors share a dtype."""
    if tensors[0].dtype == dtype:
        return tensors
    cast = [torch.empty_like(x, dtype=dtype) for x in tensors]
    torch._foreach_copy_(cast, tensors)
    return cast


class Notes:
    """What the steps of one backward pass have noted."""

    def __init__(self, multiply: Multiply, most_rows: int, dtype: torch.dtype) -> None:
        self._multiply, self._most_rows, self.dtype = multiply, most_rows, dtype
        self._pending: list[Sequence[Tensor]] = []
        self._totals: list[Tensor] = []

    def add(self, factors: Sequence[Tensor]) -> None:
        self._pending.append(factors)
        if len(self._pending) * len(factors[0]) >= self._most_rows:
            self.totals()

    def totals(self) -> list[Tensor]:
        if self._pending:
            pending, self._pending = self._pending, []
            grads = self._multiply(
                pending[0] if len(pending) == 1 else [torch.cat(each) for each in zip(*pending, strict=True)]
            )
            if self._totals:
                torch._foreach_add_(grads, self._totals)
            self._totals = grads
        return self._totals


class Tape:
    """`token` stands for the weights in the graph. It holds no copy of them, so an optimiser may change them freely."""

    def __init__(self, owner: object, weights: Sequence) -> None:
        self._owner, self._weights = owner, weights
        self._trainable = [weight.requires_grad for weight in weights]
        # By backward pass: several may cross one graph, in turn or at once.
        self.notes: dict[int, Notes] = {}
        self.token = _join(self.notes, *weights)

    def serves(self, owner: object, weights: Sequence) -> bool:
        return owner is self._owner and all(
            a is b and a.requires_grad == trainable
            for a, b, trainable in zip(weights, self._weights, self._trainable, strict=True)
        )


def notes_for(node: Any, notes: dict[int, Notes], start: Callable[[], Notes]) -> Notes | None:
    """The notes of the running backward pass, or None if it is not after the weights. `node` is the token's."""
    if node is None or not torch._C._will_engine_execute_node(node):
        return None
    task = torch._C._current_graph_task_id()
    if task not in notes:
        notes[task] = start()
    return notes[task]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, notes: dict[int, Notes], *weights: Tensor) -> Tensor:
        ctx.notes = notes
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple:
        notes = ctx.notes.pop(torch._C._current_graph_task_id(), None)
        return (None,) * len(ctx.needs_input_grad) if notes is None else (None, *cast_all(notes.totals(), notes.dtype))


_join = bare_apply(_Join)
