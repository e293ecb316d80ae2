"""Where a published array lives in one of our modules."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Place:
    """`view(tensor)` has the published array's layout, and shares memory. It applies to the tensor's gradient too."""

    tensor: Tensor
    view: Callable[[Tensor], Tensor] = lambda tensor: tensor
    # Whether the model computes this itself. The array may then be left out, and is only compared.
    fixed: bool = False
    # For an order that no view can give: from the published array to the view's.
    convert: Callable[[Tensor], Tensor] = lambda tensor: tensor
