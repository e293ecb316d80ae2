"""Where a published array lives in one of our modules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Place:
    """Our tensor for one published array.

    Attributes:
        view: gives `tensor`, or its gradient, in the published array's layout. The result shares memory with it.
        fixed: whether the model computes the tensor itself. The array may then be left out, and is only compared.
        convert: for an order that no view can give, from the published array to the view's order.
        tolerance: how far a fixed array may differ, beyond the rounding of its dtype.
        mismatch: what the error says after the name of a fixed array that differs.
    """

    tensor: Tensor
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor
    fixed: bool = False
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor
    tolerance: float = 0.0
    mismatch: str = "is not the fixed grid, code or mask that this model computes"


# Each published name with its place.
Places = Iterator[tuple[str, Place]]


def layer_places(prefix: str, layers: Mapping[str, nn.Module], as_convolutions: bool = False) -> Places:
    """The parameters of layers that the published code lays out as we do, by its name for each layer.

    Args:
        as_convolutions: whether the published code has a 1x1 convolution for each of our linear layers.
    """
    for layer_name, layer in layers.items():
        for parameter_name, tensor in layer.named_parameters():
            place = Place(tensor, as_1x1_kernel) if as_convolutions and tensor.ndim == 2 else Place(tensor)
            yield f"{prefix}{layer_name}.{parameter_name}", place


def as_1x1_kernel(weight: Tensor) -> Tensor:
    """A linear layer's weight as a convolution's, [out, in, 1, 1]."""
    return weight[:, :, None, None]


def with_batch_axis(tensor: Tensor) -> Tensor:
    """With a leading axis of size 1."""
    return tensor[None]
