"""The weights' gradients, computed for many steps of a clip at once.

A weight's gradient is `grad_output.T @ input`, summed over steps. Step by step, these would be a third of a backward
pass's launches, each tiny. So the steps of a clip share a `Tape`, a record of our own, and autograd sees:

    weights -> _WeightsToToken -> token -> step 1, step 2, ...

A step's backward pass only hands its operands to a `DeferredWeightGrads`. Every step depends on the token, so autograd
runs `_WeightsToToken.backward` after all of them. That concatenates the operands, and does one matmul for each weight.
If many rows are waiting before then, they are multiplied early, and added to running totals.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from statm_kernels.ops.block.interface import Backend
from statm_kernels.ops.block.problem import Problem, Weights
from statm_kernels.runtime import compat
from statm_kernels.runtime.layout_cache import Tensors

# Operands wait until they have this many rows. On a CPU, concatenating more costs more than it saves.
_MAX_PENDING_ROWS = {"cpu": 256, "cuda": 1 << 15}
# The block that trains fused has no memory norm, whose weights are the last.
_TRAINED_COUNT = Weights._fields.index("memory_norm_weight")


def cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast tensors that share a dtype, in one launch."""
    if tensors[0].dtype == dtype:
        return tensors
    copies = [torch.empty_like(x, dtype=dtype) for x in tensors]
    compat.foreach_copy_(copies, tensors)
    return copies


class WeightGradOperands(NamedTuple):
    """One step's share of the weights' gradients. Steps are concatenated along the first axis of each field."""

    # Each linear layer's input, and the gradient of its output.
    in_input: Tensor
    in_grad_output: Tensor
    space_input: Tensor
    space_grad_output: Tensor
    time_input: Tensor
    time_grad_output: Tensor
    up_input: Tensor
    up_grad_output: Tensor
    down_input: Tensor
    down_grad_output: Tensor
    # See `NormGrads.partial_sums`.
    attention_norm_sums: Tensor
    mlp_norm_sums: Tensor


class DeferredWeightGrads:
    """Collects the steps' operands during one backward pass, and turns them into gradients."""

    def __init__(self, backend: Backend, problem: Problem) -> None:
        self._weight_grad = backend.weight_grad
        self._max_pending_rows = _MAX_PENDING_ROWS[problem.device.type]
        self._weight_dtype = problem.weight_dtype
        self._pending: list[WeightGradOperands] = []
        self._totals: list[Tensor] = []

    def add(self, operands: WeightGradOperands) -> None:
        """Take one step's operands."""
        self._pending.append(operands)
        if len(self._pending) * len(operands.in_input) >= self._max_pending_rows:
            self._flush()

    def finish(self) -> list[Tensor]:
        """The gradients over all steps, in the order of `Weights`."""
        if self._pending:
            self._flush()
        return cast_all(self._totals, self._weight_dtype)

    def _flush(self) -> None:
        """Add the pending steps to the float32 totals."""
        if len(self._pending) == 1:
            operands = self._pending[0]
        else:
            operands = WeightGradOperands._make(torch.cat(field) for field in zip(*self._pending, strict=True))
        self._pending = []
        grads = cast("list[Tensor]", list(self._grads(operands)[:_TRAINED_COUNT]))
        if self._totals:
            compat.foreach_add_(grads, self._totals)
        self._totals = grads

    def _grads(self, operands: WeightGradOperands) -> Weights:
        attention_sums = _sum_rows(operands.attention_norm_sums).unbind()
        space_bias, space_norm_weight, space_norm_bias, time_bias, time_norm_weight, time_norm_bias = attention_sums
        down_bias, mlp_norm_weight, mlp_norm_bias = _sum_rows(operands.mlp_norm_sums).unbind()
        return Weights(
            in_weight=self._weight_grad(operands.in_grad_output, operands.in_input),
            in_bias=_sum_rows(operands.in_grad_output),
            space_weight=self._weight_grad(operands.space_grad_output, operands.space_input),
            space_bias=space_bias,
            time_weight=self._weight_grad(operands.time_grad_output, operands.time_input),
            time_bias=time_bias,
            up_weight=self._weight_grad(operands.up_grad_output, operands.up_input),
            up_bias=_sum_rows(operands.up_grad_output),
            down_weight=self._weight_grad(operands.down_grad_output, operands.down_input),
            down_bias=down_bias,
            space_norm_weight=space_norm_weight,
            space_norm_bias=space_norm_bias,
            mlp_norm_weight=mlp_norm_weight,
            mlp_norm_bias=mlp_norm_bias,
            time_norm_weight=time_norm_weight,
            time_norm_bias=time_norm_bias,
            memory_norm_weight=None,
            memory_norm_bias=None,
        )


def _sum_rows(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.float32)


# By the id of a backward pass: several may cross one graph, in turn or at once.
DeferredByPass = dict[int, DeferredWeightGrads]


class Tape:
    """Links the steps of a clip to the weights. The memory carries it from each step to the next.

    Attributes:
        token: an empty tensor that stands for the weights in the graph. It holds no copy of them, so an optimiser may
            change them freely.
        deferred: where the steps' backward passes leave their operands.
    """

    def __init__(self, owner: object, weights: Tensors) -> None:
        self._owner = owner
        self._weights = cast("Sequence[Tensor]", weights[:_TRAINED_COUNT])
        self._requires_grad = [weight.requires_grad for weight in self._weights]
        self.deferred: DeferredByPass = {}
        self.token: Tensor = _weights_to_token(self.deferred, *self._weights)

    def serves(self, owner: object, weights: Tensors) -> bool:
        """Whether another step may use this tape: it has the same owner and weights, none frozen or thawed since."""
        return owner is self._owner and all(
            weight is recorded and recorded.requires_grad == requires_grad
            for weight, recorded, requires_grad in zip(
                weights[:_TRAINED_COUNT], self._weights, self._requires_grad, strict=True
            )
        )


class _TokenContext(Protocol):
    deferred: DeferredByPass
    needs_input_grad: tuple[bool, ...]

    def set_materialize_grads(self, value: bool) -> None: ...


class _WeightsToToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _TokenContext, deferred: DeferredByPass, *weights: Tensor) -> Tensor:
        ctx.deferred = deferred
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: _TokenContext, grad_token: None) -> tuple[Tensor | None, ...]:
        deferred = ctx.deferred.pop(compat.backward_pass_id(), None)
        if deferred is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, *deferred.finish()


_weights_to_token = compat.bare_apply(_WeightsToToken)
