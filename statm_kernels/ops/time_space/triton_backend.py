"""Binds the time-space Triton kernels to inputs of one layout.

A `Launch` takes the dtypes of a kernel's pointers, its strides and its scalars, each in the order of its parameters.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.triton_backward import age_grad_kernel, backward_kernel
from statm_kernels.ops.time_space.triton_forward import forward_kernel
from statm_kernels.ops.time_space.triton_settings import settings_for
from statm_kernels.runtime.dropout import dropout_threshold_and_scale
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch

# The leading axes of each floating-point input: sample, frame, slot and head.
_AXES = {
    "q_time": "BNH",
    "keys": "BLNH",
    "values": "BLNH",
    "q": "BNH",
    "k": "BNH",
    "v": "BNH",
    "age_keys": "LH",
    "age_values": "LH",
}


class Kernels:
    """The launches for one layout of the inputs.

    Args:
        training: whether `backward` may be called.
        out_like: has the strides of the outputs and their gradients, which are contiguous by default.
        grad_like: the same for the gradients of q_time, q, k and v.
    """

    def __init__(
        self,
        inputs: Inputs,
        options: Options,
        training: bool,
        out_like: Tensor | None = None,
        grad_like: Tensor | None = None,
    ) -> None:
        batch, _, heads, head_dim = inputs.query.shape
        length = 0 if inputs.keys is None else inputs.keys.shape[1]
        dtype = inputs.query.dtype
        count_dtype = torch.int64 if inputs.counts is None else inputs.counts.dtype
        pointers = [
            *[dtype] * len(_AXES),
            count_dtype,
            torch.bool,  # slot_mask
            torch.int64,  # seed
            *[dtype] * 2,  # the outputs, or their gradients
            torch.float32,  # saved
        ]
        contiguous = torch.empty(inputs.query.shape, device="meta")
        strides = [_strides(getattr(inputs, name), axes) for name, axes in _AXES.items()]
        strides.append(_strides(contiguous if out_like is None else out_like, "BNH"))
        mask_stride = 0 if inputs.slot_mask is None else inputs.slot_mask.stride(0)
        scale = options.scale_for(head_dim)
        scalars = [mask_stride, batch, length, scale, *dropout_threshold_and_scale(options.dropout_p), options.window]
        self._separate = options.separate

        settings = settings_for(inputs, options, training, backward=False)
        programs = batch * heads * settings.row_blocks
        self.forward_launch = Launch(forward_kernel, programs, pointers, strides, scalars, settings)
        self.backward_launch: Launch | None = None
        self.age_launch: Launch | None = None
        if not training:
            return

        settings = settings_for(inputs, options, training, backward=True)
        programs = batch * heads * (settings.time_parts + settings.space_parts)
        pointers = [*pointers, *[dtype] * 6]  # the gradients of both branches' queries, keys and values
        strides = [*strides, _strides(contiguous if grad_like is None else grad_like, "BNH")]
        self.backward_launch = Launch(backward_kernel, programs, pointers, strides, scalars, settings)
        if settings.has_age_keys or settings.has_age_values:
            pointers = [*[dtype] * 4, count_dtype]
            self.age_launch = Launch(age_grad_kernel, length * heads, pointers, [], [batch, length], settings)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the outputs, and in training what `backward` needs."""
        out_space = outputs[1] if self._separate else None
        self.forward_launch((*inputs, outputs[0], out_space, saved[0] if saved else None))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        assert self.backward_launch is not None
        grad_time = grad_outputs[0]
        grad_space = grad_outputs[-1]  # the same tensor, unless the outputs are separate
        grads = Inputs._make(grad_inputs)
        branch_grads = (grads.q_time, grads.keys, grads.values, grads.q, grads.k, grads.v)
        self.backward_launch((*inputs, grad_time, grad_space, saved[0] if saved else None, *branch_grads))
        if self.age_launch is not None:
            counts = Inputs._make(inputs).counts
            self.age_launch((grads.keys, grads.values, grads.age_keys, grads.age_values, counts))


def _strides(x: Tensor | None, axes: str) -> tuple[int, ...]:
    """Of sample, frame, slot and head. An absent axis gets 0, as does one of size 1, which could spoil alignment."""
    by_axis = {} if x is None else {axis: x.stride(i) for i, axis in enumerate(axes) if x.shape[i] > 1}
    return tuple(by_axis.get(axis, 0) for axis in "BLNH")
