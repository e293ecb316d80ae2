"""The arguments of `slot_attention`, as the backends receive them."""

from typing import NamedTuple

from torch import Tensor

from statm_kernels.runtime.checks import expect_choice, expect_mask, expect_shape


class Inputs(NamedTuple):
    """The tensors of `slot_attention`."""

    q: Tensor
    k: Tensor
    v: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    slot_mask: Tensor | None


class Numbers(NamedTuple):
    """The options as the kernels take them."""

    scale: float
    weight_epsilon: float  # added to each attention weight
    total_epsilon: float  # added to each slot's total of weights
    norm_eps: float


class Options(NamedTuple):
    """The other arguments of `slot_attention`."""

    scale: float | None = None
    epsilon: float = 1e-8
    epsilon_on: str = "total"
    norm_eps: float = 1e-5
    return_masks: bool = False

    def numbers(self, dim: int) -> Numbers:
        """For queries and keys of `dim` features."""
        on_weights = self.epsilon_on == "weights"
        return Numbers(
            scale=dim**-0.5 if self.scale is None else float(self.scale),
            weight_epsilon=float(self.epsilon) if on_weights else 0.0,
            total_epsilon=0.0 if on_weights else float(self.epsilon),
            norm_eps=float(self.norm_eps),
        )


def check(inputs: Inputs, options: Options) -> None:
    """Raise if the arguments are wrong."""
    q, k, v, norm_weight, norm_bias, slot_mask = inputs
    if q is None or k is None:
        raise TypeError("q and k must be tensors, got None")
    expect_choice("epsilon_on", options.epsilon_on, ("total", "weights"))
    if isinstance(options.scale, Tensor):
        raise TypeError("scale must be a number, not a tensor; to learn it, multiply the queries by it")
    if not (options.epsilon >= 0 and options.norm_eps >= 0):
        raise ValueError(f"epsilon and norm_eps must not be negative, got {options.epsilon} and {options.norm_eps}")
    expect_shape("q", q, "BNE", [None] * 3)
    batch, _, dim = q.shape
    if dim == 0:
        raise ValueError("the width E must be at least 1")
    expect_shape("k", k, "BPE", (batch, None, dim))
    if v is not None:
        expect_shape("v", v, "BPE", k.shape)
    if (norm_weight is None) != (norm_bias is None) or (norm_weight is not None and v is not None):
        raise ValueError("norm_weight and norm_bias go together, and with v=None")
    for name in ("q", "k", "v", "norm_weight", "norm_bias"):
        x = getattr(inputs, name)
        if x is not None and not x.is_floating_point():
            raise TypeError(f"{name} must be floating-point, got {x.dtype}")
        if x is not None and name.startswith("norm"):
            expect_shape(name, x, "E", [dim])
    if slot_mask is not None:
        expect_mask("slot_mask", slot_mask, "BN", q)
