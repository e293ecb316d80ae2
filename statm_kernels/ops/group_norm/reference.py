"""Group norm in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor
from torch.nn import functional


def group_norm_reference(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, groups: int, eps: float, relu: bool
) -> Tensor:
    """A group norm of images [B, C, H, W], plus `residual`, and then a ReLU if asked for."""
    out = functional.group_norm(in_safe_layout(x), groups, weight, bias, eps)
    if residual is not None:
        out = out + residual
    return out.relu_() if relu else out


def in_safe_layout(x: Tensor) -> Tensor:
    """`x`, made contiguous where torch's channels-last group norm on a CPU would fail."""
    if not x.is_cpu:
        return x
    # Its float32 sums lose up to five digits over a large, flat image.
    loses_digits = x.dtype == torch.float32 and not torch.compiler.is_compiling()
    # Its backward pass crashes on an input that needs no gradient.
    crashes = torch.is_grad_enabled() and not x.requires_grad
    return x.contiguous() if loses_digits or crashes else x
