"""The readout in plain PyTorch. This defines what the kernels compute."""

from torch import Tensor


def readout_reference(x: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The arguments are those of `rectified_readout`."""
    return weight @ (x + shift).relu().mT + bias[:, None]
