"""`group_norm`: a group norm with the sum and the ReLU that follow it in a ResNet.

For float32 on a CPU it is one C++ kernel, which is as fast as torch's channels-last one and as accurate as its
contiguous one. On a GPU it is the op in `fused.py`.
"""

import torch
from torch import Tensor, nn

from statm_kernels.ops.group_norm.fused import Inputs, Options, fused_group_norm
from statm_kernels.ops.group_norm.reference import group_norm_reference, in_safe_layout
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.shortcut import Shortcut
from statm_kernels.runtime.unmodified import is_unmodified_with_bias


class GroupNormOp(Shortcut[Inputs, Options]):
    """The op behind `group_norm` on a CPU."""

    name = "cpu_group_norm"
    inputs_type = Inputs
    options_type = Options

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        return [group_norm_reference(*inputs, *options)]

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        x, weight, _, residual = inputs
        if x.ndim != 4 or x.shape[1] != len(weight):
            return "x is no batch of images with the norm's channels"
        if residual is not None and residual.shape != x.shape:
            return "the residual is broadcast"
        return None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer(inputs.x.shape, torch.float32, torch.channels_last)]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """Each group's mean, and one over its standard deviation."""
        return [Buffer((len(inputs.x), options.groups, 2), torch.float32)]

    def grad_inputs(self, inputs: Inputs) -> list[Buffer | None]:
        """The kernel always writes those of `x`, `weight` and `bias`."""
        image = Buffer(inputs.x.shape, torch.float32, torch.channels_last)
        channels = Buffer(inputs.weight.shape, torch.float32)
        return [image, channels, channels, None if inputs.residual is None else image]

    def saves_outputs(self, options: Options) -> bool:
        return options.relu

    def in_kernel_layout(self, inputs: Inputs) -> Inputs:
        x, weight, bias, residual = inputs
        return Inputs(
            x=x.contiguous(memory_format=torch.channels_last),
            weight=weight.contiguous(),
            bias=bias.contiguous(),
            residual=None if residual is None else residual.contiguous(memory_format=torch.channels_last),
        )


OP = GroupNormOp()


def group_norm(norm: nn.GroupNorm, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """`norm(x) + residual` for images [B, C, H, W], and then a ReLU if asked for.

    On a GPU an unmodified norm keeps the dtype of `x`, under autocast too.
    """
    if is_unmodified_with_bias(norm, nn.GroupNorm):
        is_like_x = residual is None or (residual.shape == x.shape and residual.dtype == x.dtype)
        if x.is_cuda and x.ndim == 4 and is_like_x:
            return fused_group_norm(x, norm.weight, norm.bias, residual, norm.num_groups, norm.eps, relu)
        if not x.is_cpu or torch.compiler.is_compiling():
            return group_norm_reference(x, norm.weight, norm.bias, residual, norm.num_groups, norm.eps, relu)
        (out,) = OP((x, norm.weight, norm.bias, residual), (norm.num_groups, norm.eps, relu))
        return out
    out = norm(in_safe_layout(x))
    if residual is not None:
        out = out + residual
    return out.relu() if relu else out  # not in place: a hook may hold on to the norm's output
