"""The attention inside the fused training block, in two forms: for one step with a ring, and for a whole clip.

Both read `packed`, the input projection's output of [rows, 6 H E], where it is, and write its gradient in the same
layout. Neither is an autograd node: `Training` calls their `backward`.
"""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.ops.block.interface import Attended, Backend, Ring, RingGrads
from statm_kernels.ops.block.problem import PROJECTIONS, Problem
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.clip import by_slot
from statm_kernels.runtime.buffers import Buffer


class RingAttention:
    """One step's attention. It adds the frame to a copy of the ring, since earlier steps' gradients need the old one.

    The copy is longer than the old ring while the memory is still filling.
    """

    def __init__(self, backend: Backend, problem: Problem, old_length: int, length: int) -> None:
        self._kernels = backend.Step(problem, old_length, length)
        self._old_length = old_length
        self._length = length
        self._new_ring_tensor = Buffer(problem.ring(length), problem.dtype).allocator(problem.device)
        self._new_counts = Buffer((problem.batch,), torch.int64).allocator(problem.device)
        self._sample_strides = torch.empty(problem.ring(length), device="meta").stride()[1:]

    def forward(
        self, packed: Tensor, old: Ring, slot_mask: Tensor | None, attended: Attended
    ) -> tuple[Ring, Tensor | None]:
        """Write `attended`. Returns the new ring, and what `backward` takes as `saved`."""
        new = Ring(self._new_ring_tensor(), self._new_ring_tensor(), self._new_counts())
        saved = self._kernels.forward(packed, old, slot_mask, new, attended)
        return new, saved

    def backward(
        self,
        packed: Tensor,
        new: Ring,
        slot_mask: Tensor | None,
        saved: Tensor | None,
        grad_attended: Attended,
        grad_new: RingGrads,
        grad_packed: Tensor,
    ) -> RingGrads:
        """Write `grad_packed`, and return the old ring's gradients. `grad_new` comes from the later steps."""
        grad_new = self._in_kernel_layout(grad_new)
        grad_keys = self._new_ring_tensor()
        grad_values = self._new_ring_tensor()
        grad_old = RingGrads(grad_keys, grad_values)
        self._kernels.backward(packed, new, slot_mask, saved, grad_attended, grad_new, grad_packed, grad_old)
        if self._old_length == 0:
            return RingGrads()
        if self._old_length == self._length:
            return grad_old
        return RingGrads(grad_keys.narrow(1, 0, self._old_length), grad_values.narrow(1, 0, self._old_length))

    def _in_kernel_layout(self, grads: RingGrads) -> RingGrads:
        """The kernels take both gradients or neither, with equal strides, and contiguous within each sample."""
        if grads.keys is None and grads.values is None:
            return grads
        keys = self._new_ring_tensor().zero_() if grads.keys is None else grads.keys
        values = self._new_ring_tensor().zero_() if grads.values is None else grads.values
        if keys.stride() != values.stride() or keys.stride()[1:] != self._sample_strides:
            keys = self._new_ring_tensor().copy_(keys)
            values = self._new_ring_tensor().copy_(values)
        return RingGrads(keys, values)


class _OpCall(NamedTuple):
    """The tensors of one call of the time-space op's spatial branch."""

    inputs: Inputs
    out: Tensor


class ClipAttention:
    """The attention of all frames of a clip at once, with no ring. The methods are those of `RingAttention`.

    It runs the time-space op's spatial kernels twice. For space, they attend across each frame's slots. For time, a
    slot's frames take the place of a frame's slots, and each sees itself and the `window - 1` before it.
    """

    def __init__(self, backend_name: str, problem: Problem, frames: int, window: int) -> None:
        self._frames = frames
        self._frame_shape = (frames * problem.batch, problem.slots, problem.heads, problem.head_dim)
        self._packed_shape = (frames * problem.batch, problem.slots, PROJECTIONS, problem.heads, problem.head_dim)

        # The kernels are bound to layouts, for which meta tensors are enough.
        packed = torch.empty(self._packed_shape, dtype=problem.dtype, device="meta")
        out = torch.empty(self._frame_shape, dtype=problem.dtype, device="meta")
        slot_mask = torch.empty(out.shape[:2], dtype=torch.bool, device="meta") if problem.masked else None
        space, time = self._calls(packed, Attended(out, out), slot_mask)
        op_kernels = importlib.import_module(f"statm_kernels.ops.time_space.{backend_name}_backend").Kernels
        training = True
        # The last two arguments have the strides of the output, and of the inputs' gradients.
        self._space = op_kernels(space.inputs, Options(), training, space.out, space.inputs.q)
        self._time = op_kernels(time.inputs, Options(window=window), training, time.out, time.inputs.q)

    def _calls(self, packed: Tensor, attended: Attended, slot_mask: Tensor | None) -> tuple[_OpCall, _OpCall]:
        """Views of the tensors for space, [T B, N, H, E], and for time, [B N, T, H, E]."""
        packed = packed.view(self._packed_shape)
        q, k, v, _, _, _ = packed.unbind(2)
        _, _, _, q_time, k_time, v_time = by_slot(packed, self._frames).unbind(2)
        space = _OpCall(
            inputs=Inputs(q=q, k=k, v=v, slot_mask=slot_mask),
            out=attended.space.view(self._frame_shape),
        )
        time = _OpCall(
            inputs=Inputs(q=q_time, k=k_time, v=v_time),
            out=by_slot(attended.time.view(self._frame_shape), self._frames),
        )
        return space, time

    def forward(
        self, packed: Tensor, old: Ring, slot_mask: Tensor | None, attended: Attended
    ) -> tuple[Ring, Tensor | None]:
        """Write `attended`. There is no new ring, and nothing to save."""
        space, time = self._calls(packed, attended, slot_mask)
        self._space.forward(space.inputs, [space.out], [])
        self._time.forward(time.inputs, [time.out], [])
        return Ring(), None

    def backward(
        self,
        packed: Tensor,
        new: Ring,
        slot_mask: Tensor | None,
        saved: Tensor | None,
        grad_attended: Attended,
        grad_new: RingGrads,
        grad_packed: Tensor,
    ) -> RingGrads:
        """Write `grad_packed`."""
        space, time = self._calls(packed, grad_attended, slot_mask)
        grad_space, grad_time = self._calls(grad_packed, grad_attended, None)
        self._space.backward(space.inputs, [], [grad_space.out], grad_space.inputs)
        self._time.backward(time.inputs, [], [grad_time.out], grad_time.inputs)
        return RingGrads()


Attention = RingAttention | ClipAttention
