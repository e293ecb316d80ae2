"""The paper's block in training: matrix products around fused attention and fused residual norms, as one autograd node.

Activations are [rows, width], a row for each slot.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from statm_kernels.ops.block.problem import Problem, Weights
from statm_kernels.ops.block.tape import Notes, Tape, cast_all, notes_for
from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.clip import by_slot
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.fused_op import bare_apply, beyond_kernels
from statm_kernels.runtime.layout_cache import Tensors

# Notes are joined until they have this many rows. On a CPU, joining more costs more than it saves.
_MOST_NOTED_ROWS = {"cpu": 256, "cuda": 1 << 15}
# The weights that matrix products read, which autocast narrows.
_MULTIPLIED = ("in_weight", "in_bias", "space_weight", "time_weight", "up_weight", "up_bias", "down_weight")
_WEIGHTS = 16  # the block has no memory norm


class Training:
    """The block on `frames` frames at once; a step has one."""

    def __init__(self, problem: Problem, backend_name: str, frames: int = 1) -> None:
        p, rows = problem, frames * problem.batch * problem.slots
        self.problem, self.backend_name, self.frames = p, backend_name, frames
        self.kernels: Any = importlib.import_module(f"statm_kernels.ops.block.{backend_name}_backend")
        self._mix_norm, self._mlp_norm = self.kernels.Norm(p, rows, True), self.kernels.Norm(p, rows, False)
        self._slots, self._out, self._branch = (
            Buffer((rows, p.dim), dtype).allocator(p.device) for dtype in (p.slot_dtype, p.out_dtype, p.dtype)
        )
        self._result = Buffer((frames * p.batch, p.slots, p.dim), p.out_dtype).allocator(p.device)
        self._attended = Buffer((rows, p.heads * p.width), p.dtype).allocator(p.device)
        self._packed = Buffer((rows, 6 * p.heads * p.width), p.dtype).allocator(p.device)
        self._mix_sums = Buffer((self._mix_norm.parts, 6, p.dim), torch.float32).allocator(p.device)
        self._mlp_sums = Buffer((self._mlp_norm.parts, 3, p.dim), torch.float32).allocator(p.device)
        self._ring_attention = lru_cache(256)(partial(_RingAttention, p, self.kernels))
        self._clip_attention = lru_cache(16)(partial(_ClipAttention, p, backend_name, frames))

    def step(
        self, slots: Tensor, ring: Tensors, length: int, slot_mask: Tensor | None, weights: Tensors, tape: Tape | None
    ) -> tuple[Tensor, Sequence[Tensor], Tape]:
        """`ring` is three Nones at the start of a clip. The new ring has `length` positions."""
        if tape is None or not tape.serves(self, weights[:_WEIGHTS]):
            tape = Tape(self, weights[:_WEIGHTS])
        attention = self._ring_attention(0 if ring[0] is None else ring[0].shape[1], length)
        out, *new_ring = _apply(self, attention, tape.notes, weights, tape.token, slots, slot_mask, *ring)
        return out, new_ring, tape

    def clip(self, window: int, weights: Tensors, slots: Tensor, slot_mask: Tensor | None) -> Tensor:
        """`slots` is [T * B, N, D], frame by frame."""
        tape = Tape(self, weights[:_WEIGHTS])
        return _apply(self, self._clip_attention(window), tape.notes, weights, tape.token, slots, slot_mask)[0]

    def forward(self, attention: Any, w: Weights, slots: Tensor, slot_mask: Tensor | None, ring: Tensors) -> tuple:
        """The results, and what `backward` needs."""
        linear, dtype = self.kernels.linear, self.problem.dtype
        if dtype != w.in_weight.dtype:
            narrow = cast_all([getattr(w, name) for name in _MULTIPLIED], dtype)
            w = w._replace(**dict(zip(_MULTIPLIED, narrow, strict=True)))
        x = slots.contiguous().view(-1, self.problem.dim)
        narrow_x = x.to(dtype)
        packed = linear(narrow_x, w.in_weight, w.in_bias)
        attended = self._attended(), self._attended()
        new_ring, kept = attention.forward(packed, ring, slot_mask, attended)
        space, time = linear(attended[0], w.space_weight), linear(attended[1], w.time_weight)
        mixed, out = self._out(), self._result()
        self._mix_norm.forward(
            (x, space, w.space_bias, w.space_gain, w.space_shift, time, w.time_bias, w.time_gain, w.time_shift, mixed)
        )
        narrow_mixed = mixed.to(dtype)
        hidden = linear(narrow_mixed, w.up_weight, w.up_bias, True)
        down = linear(hidden, w.down_weight)
        self._mlp_norm.forward(
            (mixed, down, w.down_bias, w.mlp_gain, w.mlp_shift, None, None, None, None, out.view_as(mixed))
        )
        activations = (x, narrow_x, packed, *attended, space, time, mixed, narrow_mixed, hidden, down)
        return (out, *new_ring), (*w, *activations, slot_mask, kept, *new_ring)

    def backward(
        self, attention: Any, saved: Sequence, d_out: Tensor | None, later: Tensors, notes: Notes | None
    ) -> tuple:
        w, rest = Weights(*saved[: len(Weights._fields)]), saved[len(Weights._fields) :]
        (
            x,
            narrow_x,
            packed,
            from_space,
            from_time,
            space,
            time,
            mixed,
            narrow_mixed,
            hidden,
            down,
            slot_mask,
            kept,
            *ring,
        ) = rest
        input_grad = self.kernels.input_grad
        d_out = torch.zeros_like(mixed) if d_out is None else d_out.contiguous().view_as(mixed)
        d_mixed, d_down, mlp_sums = self._out(), self._branch(), self._mlp_sums()
        self._mlp_norm.backward(
            (mixed, down, w.down_bias, w.mlp_gain, None, None, None, d_out, d_mixed, d_down, None, mlp_sums)
        )
        d_hidden = input_grad(d_down, w.down_weight)
        torch.ops.aten.threshold_backward.grad_input(d_hidden, hidden, 0, grad_input=d_hidden)
        input_grad(d_hidden, w.up_weight, d_mixed)
        d_x, d_space, d_time, mix_sums = self._slots(), self._branch(), self._branch(), self._mix_sums()
        self._mix_norm.backward(
            (
                x,
                space,
                w.space_bias,
                w.space_gain,
                time,
                w.time_bias,
                w.time_gain,
                d_mixed,
                d_x,
                d_space,
                d_time,
                mix_sums,
            )
        )
        d_attended = input_grad(d_space, w.space_weight), input_grad(d_time, w.time_weight)
        d_packed = self._packed()
        d_ring = attention.backward(packed, ring, slot_mask, kept, d_attended, later, d_packed)
        input_grad(d_packed, w.in_weight, d_x)
        if notes is not None:
            notes.add(
                (
                    d_packed,
                    narrow_x,
                    d_space,
                    from_space,
                    d_time,
                    from_time,
                    d_hidden,
                    narrow_mixed,
                    d_down,
                    hidden,
                    mix_sums,
                    mlp_sums,
                )
            )
        return d_x.view(-1, self.problem.slots, self.problem.dim), None, *d_ring

    def start_notes(self) -> Notes:
        return Notes(self._weight_grads, _MOST_NOTED_ROWS[self.problem.device.type], self.problem.weight_dtype)

    def _weight_grads(self, factors: Sequence[Tensor]) -> list[Tensor]:
        """In the order of `Weights`."""
        packed, space, time, up, down = (self.kernels.weight_grad(*factors[i : i + 2]) for i in range(0, 10, 2))
        in_bias, up_bias, mix, mlp = (factors[i].sum(0, dtype=torch.float32) for i in (0, 6, 10, 11))
        space_bias, space_gain, space_shift, time_bias, time_gain, time_shift = mix.unbind()
        down_bias, mlp_gain, mlp_shift = mlp.unbind()
        linears = [packed, in_bias, space, space_bias, time, time_bias, up, up_bias, down, down_bias]
        return [*linears, space_gain, space_shift, mlp_gain, mlp_shift, time_gain, time_shift]


class _RingAttention:
    """A step's attention, with the frame added to a copy of the ring."""

    def __init__(self, problem: Problem, kernels: Any, old_length: int, length: int) -> None:
        self._step, self._old_length, self._length = kernels.Step(problem, old_length, length), old_length, length
        self._ring = Buffer(problem.ring(length), problem.dtype).allocator(problem.device)
        self._count = Buffer((problem.batch,), torch.int64).allocator(problem.device)
        self._inner_strides = torch.empty(problem.ring(length), device="meta").stride()[1:]

    def forward(self, packed: Tensor, old: Tensors, slot_mask: Tensor | None, attended: Tensors) -> tuple:
        new = self._ring(), self._ring(), self._count()
        return new, self._step.forward(packed, old, slot_mask, new, attended)

    def backward(
        self,
        packed: Tensor,
        ring: Sequence[Tensor],
        slot_mask: Tensor | None,
        kept: Tensor | None,
        d_attended: Tensors,
        later: Tensors,
        d_packed: Tensor,
    ) -> tuple:
        d_keys, d_values = later[:2]
        if d_keys is not None or d_values is not None:
            d_keys, d_values = (torch.zeros_like(ring[0]) if grad is None else grad for grad in (d_keys, d_values))
            if d_keys.stride() != d_values.stride() or d_keys.stride()[1:] != self._inner_strides:
                d_keys, d_values = self._ring().copy_(d_keys), self._ring().copy_(d_values)
        found = self._ring(), self._ring()
        self._step.backward(packed, ring, slot_mask, kept, (*d_attended, d_keys, d_values), (d_packed, *found))
        if not self._old_length:
            return None, None, None
        return *(
            found if self._old_length == self._length else (grad.narrow(1, 0, self._old_length) for grad in found)
        ), None


class _ClipAttention:
    """A clip's attention: the op's spatial kernels, across each frame's slots and then along each slot's frames."""

    def __init__(self, problem: Problem, backend_name: str, frames: int, window: int) -> None:
        p, self._frames = problem, frames
        self._shape = (frames * p.batch, p.slots, -1, p.heads, p.width)
        module = importlib.import_module(f"statm_kernels.ops.time_space.{backend_name}_backend")
        rows, size = frames * p.batch * p.slots, p.heads * p.width
        packed, out = (torch.empty(rows, blocks * size, dtype=p.dtype, device="meta") for blocks in (6, 1))
        mask = torch.empty(self._shape[:2], dtype=torch.bool, device="meta") if p.masked else None
        self._kernels = [
            module.Kernels(Inputs(*inputs), Options(window=band), True, outs[0], inputs[3])
            for (inputs, outs), band in zip(self._views(packed, (out, out), mask), (0, window), strict=True)
        ]

    def _views(self, packed: Tensor, attended: Sequence, slot_mask: Tensor | None) -> list[tuple[tuple, list[Tensor]]]:
        """The op's inputs and outputs for each branch."""
        space, time = (x.view(self._shape).squeeze(2) for x in attended)
        blocks, nothing = packed.view(self._shape), (None, None, None)
        across, along = blocks.unbind(2)[:3], by_slot(blocks, self._frames).unbind(2)[3:]
        return [
            ((*nothing, *across, *nothing, slot_mask, None), [space]),
            ((*nothing, *along, *nothing, None, None), [by_slot(time, self._frames)]),
        ]

    def forward(self, packed: Tensor, ring: Tensors, slot_mask: Tensor | None, attended: Tensors) -> tuple:
        for kernels, (inputs, outputs) in zip(self._kernels, self._views(packed, attended, slot_mask), strict=True):
            kernels.forward(inputs, outputs, [])
        return (), None

    def backward(
        self,
        packed: Tensor,
        ring: Tensors,
        slot_mask: Tensor | None,
        kept: None,
        d_attended: Tensors,
        later: Tensors,
        d_packed: Tensor,
    ) -> tuple:
        given, found = self._views(packed, d_attended, slot_mask), self._views(d_packed, d_attended, None)
        for kernels, (inputs, output_grads), (input_grads, _) in zip(self._kernels, given, found, strict=True):
            kernels.backward(inputs, [], output_grads, input_grads)
        return ()


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        training: Training,
        attention: Any,
        notes: dict,
        weights: Sequence,
        token: Tensor,
        slots: Tensor,
        slot_mask: Tensor | None,
        *ring: Tensor | None,
    ) -> tuple:
        with torch._C._DisableAutocast():
            results, saved = training.forward(attention, Weights(*weights), slots, slot_mask, ring)
        ctx.context = training, attention, notes, token.grad_fn
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, *later: Tensor | None) -> tuple:
        # Compiled autograd passes a stand-in for the node, and has no place for the tape.
        if beyond_kernels((d_out, *later)) or not issubclass(type(ctx), BackwardCFunction):
            raise NotImplementedError(
                "the fused STATM block has no second derivatives (create_graph=True), batched gradients or compiled "
                'autograd; run its forward pass under use_backend("reference")'
            )
        training, attention, all_notes, join = ctx.context
        notes = notes_for(join, all_notes, training.start_notes)
        with torch._C._DisableAutocast():
            return None, None, None, None, None, *training.backward(attention, ctx.saved_tensors, d_out, later, notes)


_apply: Callable = bare_apply(_Block)
