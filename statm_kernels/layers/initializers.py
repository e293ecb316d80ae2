"""The initial weights and the layer norm of the published STATM, which is written in Flax."""

import math

from torch import Tensor, nn

# The standard deviation of a unit normal cut at two standard deviations.
_TRUNCATED_STD = 0.87962566103423978


def lecun_normal_(weight: Tensor, fan_in: int) -> Tensor:
    """Fill `weight` from a truncated normal of variance `1 / fan_in`, and return it."""
    sigma = math.sqrt(1 / fan_in) / _TRUNCATED_STD
    return nn.init.trunc_normal_(weight, std=sigma, a=-2 * sigma, b=2 * sigma)


def lecun_linear_(layer: nn.Linear) -> nn.Linear:
    """Give `layer` LeCun normal weights and a bias of zero, and return it."""
    lecun_normal_(layer.weight, layer.in_features)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def layer_norm(dim: int) -> nn.LayerNorm:
    """A layer norm with Flax's epsilon."""
    return nn.LayerNorm(dim, eps=1e-6)
