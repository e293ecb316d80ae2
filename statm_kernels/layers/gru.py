"""`GRU`, the cell with which slot attention updates its slots."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.layers.linear import Linear, is_unmodified_linear


class GRUWeights(NamedTuple):
    """A GRU's weights, with the state's biases on the reset and update gates added to the input's."""

    input_weight: Tensor  # [3 * dim, input_dim]
    input_bias: Tensor  # [3 * dim]
    state_weight: Tensor  # [3 * dim, dim]
    candidate_bias: Tensor  # [dim]


def merging_is_cheaper(rows: int, first: Tensor, second: Tensor) -> bool:
    """Whether `x @ (second @ first).T` takes less arithmetic than `x @ first.T @ second.T`, for `rows` rows of x."""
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
        self.state_bias = nn.Parameter(torch.zeros(3 * dim if gate_biases else dim))
        for gate in self.from_state.weight.detach().chunk(3):
            nn.init.orthogonal_(gate)

    def forward(self, inputs: Tensor, state: Tensor) -> Tensor:
        """The next state, [..., dim], from `inputs`, [..., input_dim]."""
        if self.has_unmodified_layers():
            return self.fused_step(inputs.flatten(0, -2), state.flatten(0, -2)).view(state.shape)
        input_reset, input_update, input_candidate = self.from_input(inputs).chunk(3, -1)
        from_state = self.from_state(state) + self._padded_state_bias(state)
        state_reset, state_update, state_candidate = from_state.chunk(3, -1)
        reset = (input_reset + state_reset).sigmoid()
        update = (input_update + state_update).sigmoid()
        candidate = (input_candidate + reset * state_candidate).tanh()
        return candidate + update * (state - candidate)

    def has_unmodified_layers(self) -> bool:
        """Whether `fused_step` and `merged_weights` may read the layers' weights instead of calling them."""
        return is_unmodified_linear(self.from_input, bias=True) and is_unmodified_linear(self.from_state, bias=False)

    def fused_step(self, inputs: Tensor, state: Tensor, projection: Tensor | None = None) -> Tensor:
        """`forward` on torch's fused cell, for a `state` of [rows, dim].

        Args:
            inputs: [rows, input_dim], or [rows, C] with a projection.
            projection: [input_dim, C], the weight of a linear layer that `inputs` have yet to go through.
        """
        weight = self.from_input.weight
        if projection is not None:
            if merging_is_cheaper(len(inputs), projection, weight):
                weight = weight @ projection
            else:
                inputs = functional.linear(inputs, projection)
        state_bias = self._padded_state_bias(state)
        return torch.gru_cell(inputs, state, weight, self.from_state.weight, self.from_input.bias, state_bias)

    def merged_weights(self) -> GRUWeights:
        """The weights without the redundant biases, as the fused round takes them."""
        dim = self.from_state.in_features
        input_bias: Tensor = self.from_input.bias
        state_bias: Tensor = self.state_bias
        if len(state_bias) > dim:
            input_bias = input_bias + functional.pad(state_bias[:-dim], (0, dim))
            state_bias = state_bias[-dim:]
        return GRUWeights(self.from_input.weight, input_bias, self.from_state.weight, state_bias)

    def load_cell(self, cell: nn.GRUCell) -> None:
        """Take the weights, dtype and device of `cell`. This GRU must have `gate_biases`."""
        zeros = cell.weight_ih.new_zeros(3 * cell.hidden_size)
        weights = {
            "from_input.weight": cell.weight_ih,
            "from_input.bias": cell.bias_ih if cell.bias else zeros,
            "from_state.weight": cell.weight_hh,
            "state_bias": cell.bias_hh if cell.bias else zeros,
        }
        self.to(cell.weight_ih).load_state_dict(weights)

    def _padded_state_bias(self, state: Tensor) -> Tensor:
        """[3 * dim], with zeros for the gates that have no bias."""
        missing = 3 * state.shape[-1] - len(self.state_bias)
        return functional.pad(self.state_bias, (missing, 0))
