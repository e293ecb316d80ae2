"""The arguments of a rollout, as its reference and its backend receive them."""

from typing import NamedTuple, Self

from torch import Tensor


class LayerWeights(NamedTuple):
    """One pre-norm layer. `in_weight` projects to q, k, v, q_time, k_time and v_time, in that order."""

    age_keys: Tensor | None
    age_values: Tensor | None
    norm_weight: Tensor
    norm_bias: Tensor
    in_weight: Tensor
    in_bias: Tensor
    time_weight: Tensor
    time_bias: Tensor
    space_weight: Tensor
    space_bias: Tensor
    mlp_norm_weight: Tensor
    mlp_norm_bias: Tensor
    up_weight: Tensor
    up_bias: Tensor
    down_weight: Tensor
    down_bias: Tensor


class Ends(NamedTuple):
    """The clip, [B, T, N, D], and the linear layers from a slot to the model's dimension and back."""

    clip: Tensor
    embed_weight: Tensor
    embed_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor


class Inputs(tuple):
    """One flat tuple, as an op needs: the `Ends`, and then each layer's `LayerWeights`."""

    def __new__(cls, *tensors: Tensor | None) -> Self:
        return super().__new__(cls, tensors)

    @property
    def ends(self) -> Ends:
        """The tensors that belong to no layer."""
        return Ends._make(self[: len(Ends._fields)])

    @property
    def layers(self) -> list[LayerWeights]:
        """The layers' weights, first layer first."""
        count = len(LayerWeights._fields)
        return [LayerWeights._make(self[start : start + count]) for start in range(len(Ends._fields), len(self), count)]


class LayerOptions(NamedTuple):
    """What a layer's weights don't say."""

    heads: int
    norm_eps: float
    mlp_norm_eps: float


class Options(NamedTuple):
    """The frames to predict, the frames remembered, and each layer's options."""

    steps: int
    capacity: int
    layers: tuple[LayerOptions, ...]
