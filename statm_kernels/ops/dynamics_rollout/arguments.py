"""The arguments of a rollout, as its reference and its backend receive them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class LayerWeights(NamedTuple):
    """One pre-norm layer. `in_weight` projects to q, k, v, q_time, k_time and v_time, in that order."""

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
    """What belongs to no layer. The linear layers go from a slot to the model's dimension and back."""

    clip: Tensor  # [B, T, N, D]
    codes: Tensor | None  # [capacity, dim], the code of each age
    seeds: Tensor | None  # from `draw_seeds`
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
    attention_dropout: float = 0.0  # on the attention weights
    dropout: float = 0.0  # in the MLP, and on each branch's output

    @property
    def drops(self) -> bool:
        """Whether it has any dropout."""
        return self.attention_dropout > 0 or self.dropout > 0


class Options(NamedTuple):
    """The frames to predict, the frames remembered, and each layer's options."""

    steps: int
    capacity: int
    layers: tuple[LayerOptions, ...]
    autocast: torch.dtype | None = None  # the dtype of the matmuls and of the result, if autocast is on

    @property
    def drops(self) -> bool:
        """Whether any layer has dropout."""
        return any(layer.drops for layer in self.layers)


class LayerSeeds(NamedTuple):
    """The seed of each of a layer's dropouts in one step."""

    weights: Tensor | None = None  # the attention weights
    attention: Tensor | None = None  # the attention's output
    hidden: Tensor | None = None
    mlp: Tensor | None = None  # the MLP's output


def draw_seeds(options: Options, device: torch.device) -> Tensor | None:
    """A seed as `draw_seed` gives it for every dropout of a rollout, [steps, layers, dropouts, 2], if it has any."""
    shape = (options.steps, len(options.layers), len(LayerSeeds._fields), 2)
    return torch.randint(1 << 32, shape, device=device) if options.drops else None


def layer_seeds(seeds: Tensor | None, step: int, layer: int) -> LayerSeeds:
    """One step's and layer's part of what `draw_seeds` gave."""
    return LayerSeeds() if seeds is None else LayerSeeds(*seeds[step, layer].unbind())


def output_dtype(inputs: Inputs, options: Options) -> torch.dtype:
    """That of the predictions. Autocast leaves float64 alone."""
    dtype = inputs.ends.clip.dtype
    return dtype if options.autocast is None or dtype == torch.float64 else options.autocast
