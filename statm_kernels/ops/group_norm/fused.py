"""The group norm as a fused op, for a GPU.

torch's own runs in float32 under autocast, and copies a channels-last image into the other layout. This one keeps the
image's dtype and layout, and only its statistics are float32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.group_norm.reference import group_norm_reference
from statm_kernels.ops.group_norm.small_call import small_call
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.fused_op import FusedOp

MAX_GROUP_SIZE = 64  # channels


class Inputs(NamedTuple):
    """The tensors of `group_norm_reference`. For the fused op, images are [B, H, W, C]."""

    x: Tensor
    weight: Tensor
    bias: Tensor
    residual: Tensor | None


class Options(NamedTuple):
    """The other arguments of `group_norm_reference`."""

    groups: int
    eps: float
    relu: bool


class FusedGroupNormOp(FusedOp[Inputs, Options]):
    """The op behind `group_norm` on a GPU. Its weight and bias may be float32 beside narrower images."""

    name = "group_norm"
    inputs_type = Inputs
    options_type = Options
    small_call = staticmethod(small_call)
    kernels = ("triton",)

    def check(self, inputs: Inputs, options: Options) -> None:
        x, weight, bias, residual = inputs
        expect_shape("x", x, "BHWC", [None] * 4)
        expect_shape("weight", weight, "C", x.shape[3:])
        expect_shape("bias", bias, "C", x.shape[3:])
        if residual is not None:
            expect_shape("residual", residual, "BHWC", x.shape)
        if options.groups < 1 or x.shape[3] % options.groups:
            raise ValueError(f"groups must divide the {x.shape[3]} channels, got {options.groups}")

    def _check_devices_and_dtypes(self, inputs: Inputs) -> None:
        x, weight, bias, residual = inputs
        if weight.dtype == bias.dtype == torch.promote_types(x.dtype, torch.float32):
            inputs = Inputs(x, weight.new_empty(0, dtype=x.dtype), bias.new_empty(0, dtype=x.dtype), residual)
        super()._check_devices_and_dtypes(inputs)

    def cast(self, inputs: Inputs) -> Inputs:
        """Autocast changes nothing: the arithmetic is float32 anyway."""
        return inputs

    def reference(self, inputs: Inputs, options: Options) -> list[Tensor]:
        x, weight, bias, residual = inputs
        residual = None if residual is None else residual.movedim(3, 1)
        return [group_norm_reference(x.movedim(3, 1), weight, bias, residual, *options).movedim(1, 3)]

    def unsupported_reason(self, inputs: Inputs, options: Options) -> str | None:
        if 0 in inputs.x.shape[1:]:
            return "the group norm's kernels take no empty images"
        group_size = inputs.x.shape[3] // options.groups
        if MAX_GROUP_SIZE % group_size:
            return f"the group norm's kernels take groups whose size divides {MAX_GROUP_SIZE}, not {group_size}"
        return None

    def outputs(self, inputs: Inputs, options: Options) -> list[Buffer]:
        return [Buffer(inputs.x.shape, inputs.x.dtype)]

    def saved(self, inputs: Inputs, options: Options, backend_name: str) -> list[Buffer]:
        """For each channel, its group's mean, and one over its standard deviation."""
        return [Buffer(torch.Size((inputs.x.shape[0], 2, inputs.x.shape[3])), torch.float32)]

    def in_kernel_layout(self, inputs: Inputs) -> Inputs:
        return Inputs._make(None if x is None else x.contiguous() for x in inputs)


OP = FusedGroupNormOp()


def fused_group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, groups: int, eps: float, relu: bool
) -> Tensor:
    """`group_norm_reference` for images [B, C, H, W]. The result is channels-last, and has the dtype of `x`."""
    residual = None if residual is None else residual.movedim(1, 3)
    (out,) = OP((x.movedim(1, 3), weight, bias, residual), (groups, eps, relu))
    return out.movedim(3, 1)
