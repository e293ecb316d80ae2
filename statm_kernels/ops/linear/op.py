"""A linear layer on our matrix product, which in float32 is twice as fast as torch's on AMD processors."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.runtime.cpp_eager import runs_on_cpp
from statm_kernels.runtime.fused_op import bare_apply, beyond_kernels
from statm_kernels.runtime.unmodified import is_unmodified


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`functional.linear`, and then a ReLU if asked for."""
    if runs_on_cpp(x, weight, bias) and weight.is_contiguous() and x.shape[-1:] == weight.shape[1:]:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return _apply(rows, weight, bias if bias is None else bias.contiguous(), relu).view(*x.shape[:-1], -1)
    out = functional.linear(x, weight, bias)
    return out.relu() if relu else out


def through(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, by `linear` wherever that is a stock linear layer."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return layer(x)
    if is_unmodified(layer, nn.Sequential):
        return reduce(lambda x, part: through(part, x), layer, x)
    return linear(x, layer.weight, layer.bias) if is_unmodified(layer, nn.Linear) else layer(x)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def forward_relu(self, x: Tensor) -> Tensor:
        """For `then_relu`."""
        return linear(x, self.weight, self.bias, relu=True)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        from statm_kernels.ops.linear import cpp_backend as cpp_products

        out = cpp_products.linear(x, weight, bias, relu)
        ctx.save_for_backward(x, weight, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        from statm_kernels.ops.linear import cpp_backend as cpp_products

        (x, weight, out), (for_x, for_weight, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        if out is not None:
            d_out = torch.ops.aten.threshold_backward(d_out, out, 0)
        d_bias = d_out.sum(0) if for_bias else None
        if beyond_kernels([d_out]) or not runs_on_cpp(d_out, x, weight):
            return d_out @ weight if for_x else None, d_out.T @ x if for_weight else None, d_bias, None
        d_out = d_out.contiguous()
        d_x = cpp_products.input_grad(d_out, weight.contiguous()) if for_x else None
        return d_x, cpp_products.weight_grad(d_out, x.contiguous()) if for_weight else None, d_bias, None


_apply = bare_apply(_Linear)
