"""A group norm with the sum and the ReLU that follow it. For channels-last float32 on a CPU it is one C++ kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.runtime.cpp_eager import runs_on_cpp
from statm_kernels.runtime.fused_op import bare_apply, beyond_kernels
from statm_kernels.runtime.unmodified import is_unmodified_with_bias


def group_norm(norm: nn.GroupNorm, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`norm(x) + residual`, for images [B, C, H, W]."""
    fusable = is_unmodified_with_bias(norm, nn.GroupNorm)
    if fusable and runs_on_cpp(x, residual, norm.weight, norm.bias):
        return _apply(x, norm.weight, norm.bias, residual, norm.num_groups, norm.eps, relu)
    # On a CPU, torch crashes in the backward pass of a channels-last input that needs no gradient.
    crashes = x.is_cpu and torch.is_grad_enabled() and not x.requires_grad
    out = norm(x.contiguous() if crashes else x)
    out = out if residual is None else out + residual
    if not relu:
        return out
    return out.relu_() if fusable else out.relu()  # a hook may hold on to the norm's output


def _rows(x: Any) -> Any:
    """[B, H * W, C], which for a channels-last image is a view."""
    return None if x is None else x.permute(0, 2, 3, 1).contiguous().flatten(1, 2)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, residual: Tensor | None, groups: int, eps: float, relu: bool
    ) -> Tensor:
        from statm_kernels import _cpu

        out, statistics = torch.empty_like(x, memory_format=torch.channels_last), x.new_empty(len(x), groups, 2)
        tensors = _rows(x), gain.contiguous(), statistics, _rows(out), shift.contiguous(), _rows(residual)
        _cpu.group_norm_forward(tensors, eps, relu, torch.get_num_threads())
        ctx.eps = eps
        ctx.save_for_backward(x, gain, statistics, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        from statm_kernels import _cpu

        x, gain, statistics, rectified = ctx.saved_tensors
        if rectified is not None:
            d_out = torch.ops.aten.threshold_backward(d_out, rectified, 0)
        if beyond_kernels([d_out]):
            shift, groups = torch.zeros_like(gain), statistics.shape[1]
            _, pull, *_ = torch.func.vjp(
                lambda x, w, b: functional.group_norm(x.contiguous(), groups, w, b, ctx.eps), x, gain, shift
            )
            d_x, d_gain, d_shift = pull(d_out.contiguous())
        else:
            d_x, partial = torch.empty_like(x, memory_format=torch.channels_last), x.new_empty(len(x), 2, len(gain))
            tensors = _rows(x), gain.contiguous(), statistics, _rows(d_out), _rows(d_x), partial
            _cpu.group_norm_backward(tensors, ctx.eps, False, torch.get_num_threads())
            d_gain, d_shift = partial.sum(0)
        return d_x, d_gain, d_shift, d_out if ctx.needs_input_grad[3] else None, None, None, None


_apply = bare_apply(_GroupNorm)
