"""`Linear`, the linear layer that all our layers are built of."""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from statm_kernels.layers.initializers import lecun_linear_
from statm_kernels.ops.linear.op import linear
from statm_kernels.runtime.checks import expect_choice
from statm_kernels.runtime.unmodified import is_unmodified, is_unmodified_with_bias


class Linear(nn.Linear):
    """An `nn.Linear` that runs on our matmul where that is faster than torch's.

    Args:
        init: the initial weights: "torch" as in `nn.Linear`, or "lecun" as in Flax.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        init: str = "torch",
    ) -> None:
        expect_choice("init", init, ("torch", "lecun"))
        super().__init__(in_features, out_features, bias, device, dtype)
        if init == "lecun":
            lecun_linear_(self)

    def forward(self, x: Tensor) -> Tensor:
        """From [..., in_features] to [..., out_features]."""
        return linear(x, self.weight, self.bias)

    def forward_relu(self, x: Tensor) -> Tensor:
        """`forward` and a ReLU in one kernel; see `then_relu`."""
        return linear(x, self.weight, self.bias, relu=True)


# Fast paths read the weights of both, since users swap in layers of their own.
LINEAR_TYPES = (Linear, nn.Linear)


def is_unmodified_linear(layer: nn.Module, *, bias: bool | None = None) -> TypeGuard[nn.Linear]:
    """Whether `layer` is an unmodified `Linear` or `nn.Linear`, so that its weights say all that it computes.

    Args:
        bias: True if it must have a bias, and False if it must have none.
    """
    kind = type(layer)
    if kind not in LINEAR_TYPES:
        return False
    if bias:
        return is_unmodified_with_bias(layer, kind)
    return is_unmodified(layer, kind) and (bias is None or layer.bias is None)
