"""`GRU`, the cell with which slot attention updates its slots."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.linear import Linear, is_unmodified_linear
from statm_kernels.runtime import compat
from statm_kernels.runtime.unmodified import is_unmodified


class GRUWeights(NamedTuple):
    """The weights of a `GRU` or an `nn.GRUCell`. Their rows are for reset, update and candidate."""

    input_weight: Tensor  # [3 * dim, input_dim]
    input_bias: Tensor | None  # [3 * dim]
    state_weight: Tensor  # [3 * dim, dim]
    state_bias: Tensor | None  # [3 * dim], or the candidate's alone, [dim]

    def merged_biases(self) -> tuple[Tensor, Tensor]:
        """The input's bias plus the state's on the reset and update gates, and the state's on the candidate."""
        dim = self.state_weight.shape[1]
        input_bias = self.input_weight.new_zeros(3 * dim) if self.input_bias is None else self.input_bias
        state_bias = self.state_weight.new_zeros(dim) if self.state_bias is None else self.state_bias
        if len(state_bias) == dim:
            return input_bias, state_bias
        return input_bias + functional.pad(state_bias[:-dim], (0, dim)), state_bias[-dim:]


def merging_is_cheaper(rows: int, first: Tensor, second: Tensor) -> bool:
    """Whether `x @ (second @ first).T` takes less arithmetic than `x @ first.T @ second.T`, for `rows` rows of x."""
    if compat.is_exporting():  # a choice by the batch size would tie the program to a range of sizes
        return False
    middle, inputs = first.shape
    merged = (rows + middle) * inputs * len(second)
    one_by_one = rows * (first.numel() + second.numel())
    return merged < one_by_one


class GRU(nn.Module):
    """Computes what `nn.GRUCell` does, from two linear layers. Their rows are for reset, update and candidate.

    Args:
        input_dim, dim: the sizes of the input and of the state.
        gate_biases: whether the state has biases on the reset and update gates. These are redundant beside the
            input's; `nn.GRUCell` has them, and Flax's cell does not.
    """

    def __init__(self, input_dim: int, dim: int, gate_biases: bool) -> None:
        super().__init__()
        self.from_input = Linear(input_dim, 3 * dim, init="lecun")
        self.from_state = Linear(dim, 3 * dim, bias=False)
        self.state_bias: nn.Parameter | None = nn.Parameter(torch.zeros(3 * dim if gate_biases else dim))
        for gate in self.from_state.weight.detach().chunk(3):
            nn.init.orthogonal_(gate)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        """The next state, [..., dim], from `inputs`, [..., input_dim]."""
        weights = self.readable_weights()
        if weights is not None:
            return gru_step(weights, inputs.flatten(0, -2), state.flatten(0, -2)).view(state.shape)
        input_reset, input_update, input_candidate = self.from_input(inputs).chunk(3, -1)
        from_state = self.from_state(state)
        if self.state_bias is not None:
            from_state = from_state + _padded(self.state_bias, state)
        state_reset, state_update, state_candidate = from_state.chunk(3, -1)
        reset = (input_reset + state_reset).sigmoid()
        update = (input_update + state_update).sigmoid()
        candidate = (input_candidate + reset * state_candidate).tanh()
        return candidate + update * (state - candidate)

    def readable_weights(self) -> GRUWeights | None:
        """The weights, or None if a layer is modified and has to be called."""
        if not (is_unmodified_linear(self.from_input) and is_unmodified_linear(self.from_state, bias=False)):
            return None
        if (self.from_input.bias is None) != (self.state_bias is None):  # torch's CUDA cell takes both or neither
            return None
        return GRUWeights(self.from_input.weight, self.from_input.bias, self.from_state.weight, self.state_bias)

    def take_parameters(self, cell: nn.GRUCell) -> None:
        """Use the very parameters of `cell`, so that they stay frozen, tied or absent."""
        self.from_input.weight = cell.get_parameter("weight_ih")
        self.from_state.weight = cell.get_parameter("weight_hh")
        self.from_input.register_parameter("bias", cell.get_parameter("bias_ih") if cell.bias else None)
        self.state_bias = cell.get_parameter("bias_hh") if cell.bias else None

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Version 0.1 gave a cell without biases some to train, so its state dicts bring them back."""
        stored = (state_dict.get(prefix + name) for name in ("from_input.bias", "state_bias"))
        if self.state_bias is None and self.from_input.bias is None and all(bias is not None for bias in stored):
            weight = self.from_state.weight
            self.from_input.bias = nn.Parameter(weight.new_zeros(len(weight)))
            self.state_bias = nn.Parameter(weight.new_zeros(len(weight)))
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def read_gru(gru: nn.Module | None) -> GRUWeights | None:
    """The weights of an unmodified `GRU` or `nn.GRUCell`. None for anything else, which has to be called."""
    if isinstance(gru, GRU) and is_unmodified(gru, GRU):
        return gru.readable_weights()
    if isinstance(gru, nn.GRUCell) and is_unmodified(gru, nn.GRUCell):
        return GRUWeights(gru.weight_ih, gru.bias_ih, gru.weight_hh, gru.bias_hh)
    return None


def gru_step(weights: GRUWeights, inputs: Tensor, state: Tensor, projection: Tensor | None = None) -> Tensor:
    """The next state, [rows, dim], on torch's fused cell.

    Args:
        inputs: [rows, input_dim], or [rows, C] with a projection.
        projection: [input_dim, C], the weight of a linear layer that `inputs` have yet to go through.
    """
    input_weight = weights.input_weight
    if projection is not None:
        if merging_is_cheaper(inputs.shape[0], projection, input_weight):
            input_weight = input_weight @ projection
        else:
            inputs = functional.linear(inputs, projection)
    state_bias = None if weights.state_bias is None else _padded(weights.state_bias, state)
    return torch.gru_cell(inputs, state, input_weight, weights.state_weight, weights.input_bias, state_bias)


def _padded(state_bias: Tensor, state: Tensor) -> Tensor:
    """[3 * dim], with zeros for the gates that have no bias."""
    missing = 3 * state.shape[-1] - len(state_bias)
    return functional.pad(state_bias, (missing, 0)) if missing else state_bias
