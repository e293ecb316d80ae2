"""Binds the Triton kernels to inputs of one layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_backward import age_grad_kernel, backward_kernel
from statm_kernels.ops.time_space.triton_forward import forward_kernel
from statm_kernels.ops.time_space.triton_settings import settings_for
from statm_kernels.runtime.dropout import threshold_and_gain
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch

_AXES = ("BNH", "BLNH", "BLNH", "BNH", "BNH", "BNH", "LH", "LH")


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool, *layouts: Tensor) -> None:
        """`layouts` are two tensors with the strides of the outputs and of the frames' gradients, if not contiguous."""
        batch, _, heads, width = inputs.query.shape
        dtype = inputs.query.dtype
        length = 0 if inputs.keys is None else inputs.keys.shape[1]
        count_dtype = torch.int64 if inputs.counts is None else inputs.counts.dtype
        pointers = [*[dtype] * len(_AXES), count_dtype, torch.bool, torch.int64, dtype, dtype, torch.float32]
        strides = [_strides(x, axes) for x, axes in zip(inputs, _AXES, strict=False)]
        out_strides, grad_strides = (
            _strides(x, "BNH") for x in layouts or [torch.empty(inputs.query.shape, device="meta")] * 2
        )
        strides.append(out_strides)
        mask_stride = 0 if inputs.slot_mask is None else inputs.slot_mask.stride(0)
        scalars = [mask_stride, batch, length, float(options.scale_for(width)), *threshold_and_gain(options.dropout_p)]
        scalars.append(options.window)
        self._separate = options.separate

        settings = settings_for(inputs, options, training, backward=False)
        programs = batch * heads * settings.row_blocks
        self.forward_launch = Launch(forward_kernel, programs, pointers, strides, scalars, settings)
        self.backward_launch = self.age_launch = None
        if training:
            settings = settings_for(inputs, options, training, backward=True)
            programs = batch * heads * (settings.time_parts + settings.space_parts)
            self.backward_launch = Launch(
                backward_kernel, programs, pointers + [dtype] * 6, [*strides, grad_strides], scalars, settings
            )
            if settings.aged_keys or settings.aged_values:
                pointers = [*[dtype] * 4, count_dtype]
                self.age_launch = Launch(age_grad_kernel, length * heads, pointers, [], [batch, length], settings)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        self.forward_launch((*inputs, outputs[0], outputs[1] if self._separate else None, kept[0] if kept else None))

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        assert self.backward_launch is not None
        self.backward_launch((*inputs, output_grads[0], output_grads[-1], kept[0] if kept else None, *input_grads[:6]))
        if self.age_launch is not None:
            grads = Inputs(*input_grads)
            self.age_launch((grads.keys, grads.values, grads.age_keys, grads.age_values, Inputs(*inputs).counts))


def _strides(x: Tensor | None, axes: str) -> tuple[int, ...]:
    """Of sample, frame, slot and head. An axis of one entry gets 0: its arbitrary stride could spoil alignment."""
    found = {} if x is None else {axis: x.stride(i) for i, axis in enumerate(axes) if x.shape[i] > 1}
    return tuple(found.get(axis, 0) for axis in "BLNH")
