"""A linear layer in plain PyTorch. This defines what the kernel computes."""

from torch import Tensor
from torch.nn import functional


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """The arguments are those of `linear`."""
    out = functional.linear(x, weight, bias)
    return out.relu() if relu else out
