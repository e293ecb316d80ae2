"""The fused training step: the paper's STATM block as one autograd node, with a backward pass written out by hand.

Composed from modules, a step is dozens of tiny ops, and costs what their Python and launches cost. Here it is five
matmuls and three fused kernels. With `x` the slots, a row of D for each:

    packed   = in_proj(x)                                           matmul: q, k and v for space, and for time
    attended = attention(packed, ring)                              kernel: also adds the frame to the ring
    mixed    = space_norm(x + space_out(attended.space))            two matmuls, and
             + time_norm(x + time_out(attended.time))               one kernel for both residuals and norms
    hidden   = relu(up(mixed))                                      matmul
    out      = mlp_norm(mixed + down(hidden))                       matmul, and a kernel for the residual and norm

`Training.forward` runs those lines, and `Training.backward` runs them in reverse, for the slots' and the ring's
gradients. The weights' gradients are computed for many steps at once; see `tape.py`. The attention is in
`attention.py`, the norms are in `residual_norm.py`, and all kernels come from a backend of `interface.py`.

Under autocast, the matmuls and the ring are in low precision, and the norms' outputs in float32.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from statm_kernels.ops.block.attention import Attention, ClipAttention, RingAttention
from statm_kernels.ops.block.interface import Attended, Ring, RingGrads, load_backend
from statm_kernels.ops.block.problem import PROJECTIONS, Problem, Weights
from statm_kernels.ops.block.residual_norm import NormBranch, ResidualNorm
from statm_kernels.ops.block.tape import DeferredByPass, DeferredWeightGrads, Tape, WeightGradOperands, cast_all
from statm_kernels.runtime import compat, paths
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.op import beyond_kernels

# What autocast casts. The other biases are added by the norms' kernels, in float32.
_MATMUL_WEIGHTS = ("in_weight", "in_bias", "space_weight", "time_weight", "up_weight", "up_bias", "down_weight")


class Saved(NamedTuple):
    """The activations that the backward pass needs, named as in the module's docstring.

    Each has a row for each slot, and D columns unless it says otherwise.
    """

    x: Tensor
    cast_x: Tensor  # in the matmuls' dtype; without autocast, `x` itself
    packed: Tensor  # 6 * H * E columns
    attended_space: Tensor  # H * E columns, as has `attended_time`
    attended_time: Tensor
    space_out: Tensor  # without its bias, as are `time_out` and `down`
    time_out: Tensor
    mixed: Tensor
    cast_mixed: Tensor
    hidden: Tensor  # a column for each of the MLP's units
    down: Tensor
    slot_mask: Tensor | None
    attention: Tensor | None  # whatever the attention's kernel saved
    keys: Tensor | None  # the new ring, [B, L, N, H, E]
    values: Tensor | None
    counts: Tensor | None


class Training:
    """The post-norm block with a residual for each branch, on `frames` frames at once. A step has one frame."""

    def __init__(self, problem: Problem, backend_name: str, frames: int = 1) -> None:
        self.problem = problem
        self.backend_name = backend_name
        self.backend = load_backend(backend_name)
        rows = frames * problem.batch * problem.slots
        self._attention_norm = ResidualNorm(self.backend, problem, rows, branches=2)
        self._mlp_norm = ResidualNorm(self.backend, problem, rows, branches=1)
        self._ring_attention = lru_cache(256)(partial(RingAttention, self.backend, problem))
        self._clip_attention = lru_cache(16)(partial(ClipAttention, backend_name, problem, frames))

        device = problem.device
        out_shape = (frames * problem.batch, problem.slots, problem.dim)
        self._new_packed = Buffer((rows, PROJECTIONS * problem.qkv_dim), problem.dtype).allocator(device)
        self._new_attended = Buffer((rows, problem.qkv_dim), problem.dtype).allocator(device)
        self._new_mixed = Buffer((rows, problem.dim), problem.out_dtype).allocator(device)
        self._new_out = Buffer(out_shape, problem.out_dtype).allocator(device)

    def step(
        self, slots: Tensor, ring: Tensors, length: int, slot_mask: Tensor | None, weights: Tensors, tape: Tape | None
    ) -> tuple[Tensor, Sequence[Tensor], Tape]:
        """Run the block on one frame, differentiably.

        Args:
            slots: [B, N, D].
            ring: the memory's keys, values and counts, which are None at the start of a clip. They are not changed.
            length: the positions in the new ring.
            slot_mask: contiguous bool [B, N].
            weights: in the order of `Weights`.
            tape: what the step before returned.

        Returns:
            The predicted slots, the new ring's keys, values and counts, and the tape for the next step.
        """
        if tape is None or not tape.serves(self, weights):
            tape = Tape(self, weights)
        keys, values, counts = ring
        old_length = 0 if keys is None else keys.shape[1]
        call = _Call(self, self._ring_attention(old_length, length), Weights._make(weights), tape.deferred)
        out, *new_ring = _apply_block(call, tape.token, slots, slot_mask, keys, values, counts)
        return out, new_ring, tape

    def clip(self, window: int, weights: Tensors, slots: Tensor, slot_mask: Tensor | None) -> Tensor:
        """What steps from an empty memory of `window` frames would give. `slots` is [T B, N, D], frame by frame."""
        tape = Tape(self, weights)
        call = _Call(self, self._clip_attention(window), Weights._make(weights), tape.deferred)
        out, *_ = _apply_block(call, tape.token, slots, slot_mask, *Ring())
        return out

    def cast_weights(self, weights: Weights) -> Weights:
        """`weights`, with those that matmuls read in the matmuls' dtype."""
        if weights.in_weight.dtype == self.problem.dtype:
            return weights
        copies = cast_all([getattr(weights, name) for name in _MATMUL_WEIGHTS], self.problem.dtype)
        return weights._replace(**dict(zip(_MATMUL_WEIGHTS, copies, strict=True)))

    def forward(
        self, attention: Attention, weights: Weights, slots: Tensor, slot_mask: Tensor | None, ring: Ring
    ) -> tuple[Tensor, Saved]:
        """The predicted slots, and the activations, among which is the new ring."""
        linear = self.backend.linear
        x = slots.contiguous().view(-1, self.problem.dim)
        cast_x = x.to(self.problem.dtype)
        packed = linear(cast_x, weights.in_weight, weights.in_bias)

        attended = Attended(space=self._new_attended(), time=self._new_attended())
        new_ring, attention_saved = attention.forward(packed, ring, slot_mask, attended)

        space_out = linear(attended.space, weights.space_weight)
        time_out = linear(attended.time, weights.time_weight)
        mixed = self._new_mixed()
        self._attention_norm.forward(x, _space_branch(space_out, weights), _time_branch(time_out, weights), out=mixed)

        cast_mixed = mixed.to(self.problem.dtype)
        hidden = linear(cast_mixed, weights.up_weight, weights.up_bias, relu=True)
        down = linear(hidden, weights.down_weight)
        out = self._new_out()
        self._mlp_norm.forward(mixed, _mlp_branch(down, weights), out=out.view_as(mixed))

        return out, Saved(
            x=x,
            cast_x=cast_x,
            packed=packed,
            attended_space=attended.space,
            attended_time=attended.time,
            space_out=space_out,
            time_out=time_out,
            mixed=mixed,
            cast_mixed=cast_mixed,
            hidden=hidden,
            down=down,
            slot_mask=slot_mask,
            attention=attention_saved,
            keys=new_ring.keys,
            values=new_ring.values,
            counts=new_ring.counts,
        )

    def backward(
        self, attention: Attention, weights: Weights, saved: Saved, grad_output: Tensor | None, grad_new_ring: RingGrads
    ) -> tuple[Tensor, RingGrads, WeightGradOperands]:
        """The gradients of the slots and of the old ring, and what those of the weights will be made from."""
        input_grad = self.backend.input_grad
        if grad_output is None:  # only the new ring was used
            grad_output = torch.zeros_like(saved.mixed)
        grad_output = grad_output.contiguous().view_as(saved.mixed)

        # out = mlp_norm(mixed + down(hidden)), where hidden = relu(up(mixed))
        mlp_branch = _mlp_branch(saved.down, weights)
        grad_mixed, (grad_down,), mlp_sums = self._mlp_norm.backward(saved.mixed, mlp_branch, grad_output=grad_output)
        grad_up = input_grad(grad_down, weights.down_weight)
        torch.ops.aten.threshold_backward.grad_input(grad_up, saved.hidden, 0, grad_input=grad_up)  # the ReLU, in place
        input_grad(grad_up, weights.up_weight, accumulate_into=grad_mixed)

        # mixed = space_norm(x + space_out(attended.space)) + time_norm(x + time_out(attended.time))
        space_branch = _space_branch(saved.space_out, weights)
        time_branch = _time_branch(saved.time_out, weights)
        grad_x, (grad_space_out, grad_time_out), attention_sums = self._attention_norm.backward(
            saved.x, space_branch, time_branch, grad_output=grad_mixed
        )
        grad_attended = Attended(
            space=input_grad(grad_space_out, weights.space_weight),
            time=input_grad(grad_time_out, weights.time_weight),
        )

        # attended = attention(packed, ring), where packed = in_proj(x)
        new_ring = Ring(saved.keys, saved.values, saved.counts)
        grad_packed = self._new_packed()
        grad_old_ring = attention.backward(
            saved.packed, new_ring, saved.slot_mask, saved.attention, grad_attended, grad_new_ring, grad_packed
        )
        input_grad(grad_packed, weights.in_weight, accumulate_into=grad_x)

        operands = WeightGradOperands(
            in_input=saved.cast_x,
            in_grad_output=grad_packed,
            space_input=saved.attended_space,
            space_grad_output=grad_space_out,
            time_input=saved.attended_time,
            time_grad_output=grad_time_out,
            up_input=saved.cast_mixed,
            up_grad_output=grad_up,
            down_input=saved.hidden,
            down_grad_output=grad_down,
            attention_norm_sums=attention_sums,
            mlp_norm_sums=mlp_sums,
        )
        return grad_x.view(-1, self.problem.slots, self.problem.dim), grad_old_ring, operands


def _space_branch(space_out: Tensor, weights: Weights) -> NormBranch:
    return NormBranch(space_out, weights.space_bias, weights.space_norm_weight, weights.space_norm_bias)


def _time_branch(time_out: Tensor, weights: Weights) -> NormBranch:
    return NormBranch(time_out, weights.time_bias, weights.time_norm_weight, weights.time_norm_bias)


def _mlp_branch(down: Tensor, weights: Weights) -> NormBranch:
    return NormBranch(down, weights.down_bias, weights.mlp_norm_weight, weights.mlp_norm_bias)


class _Call(NamedTuple):
    """The arguments of `_Block` that autograd does not follow. It reaches the weights through the tape's token."""

    training: Training
    attention: Attention
    weights: Weights
    deferred: DeferredByPass


class _BlockGrads(NamedTuple):
    """A gradient for each argument of `_Block.forward`."""

    call: None = None
    token: None = None
    slots: Tensor | None = None
    slot_mask: None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    counts: None = None


class _BlockContext(Protocol):
    training: Training
    attention: Attention
    deferred: DeferredByPass
    token_node: Node | None  # None if no weight requires a gradient
    saved_tensors: tuple[Tensor | None, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


class _Block(torch.autograd.Function):
    """Puts `Training.forward` and `Training.backward` into autograd's graph. Its outputs are `out` and the new ring."""

    @staticmethod
    def forward(
        ctx: _BlockContext,
        call: _Call,
        token: Tensor,
        slots: Tensor,
        slot_mask: Tensor | None,
        keys: Tensor | None,
        values: Tensor | None,
        counts: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        with compat.autocast_disabled():
            weights = call.training.cast_weights(call.weights)
            out, saved = call.training.forward(call.attention, weights, slots, slot_mask, Ring(keys, values, counts))
        ctx.training = call.training
        ctx.attention = call.attention
        ctx.deferred = call.deferred
        ctx.token_node = token.grad_fn
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights, *saved)
        return out, saved.keys, saved.values, saved.counts

    @staticmethod
    def backward(
        ctx: _BlockContext,
        grad_output: Tensor | None,
        grad_keys: Tensor | None,
        grad_values: Tensor | None,
        grad_counts: None,
    ) -> _BlockGrads:
        # Compiled autograd passes a stand-in for the node, and has no place for the tape.
        if beyond_kernels((grad_output, grad_keys, grad_values)) or not compat.is_autograd_node(ctx):
            raise NotImplementedError(
                "the fused STATM block has no second derivatives (create_graph=True), batched gradients or compiled "
                'autograd; run its forward pass under use_backend("reference")'
            )
        tensors = ctx.saved_tensors
        weights = Weights._make(tensors[: len(Weights._fields)])
        saved = Saved._make(tensors[len(Weights._fields) :])
        with compat.autocast_disabled(), paths.if_watched("block_backward", ctx.training.backend_name):
            grad_slots, grad_old_ring, operands = ctx.training.backward(
                ctx.attention, weights, saved, grad_output, RingGrads(grad_keys, grad_values)
            )
            _defer_weight_grads(ctx, operands)
        return _BlockGrads(slots=grad_slots, keys=grad_old_ring.keys, values=grad_old_ring.values)


def _defer_weight_grads(ctx: _BlockContext, operands: WeightGradOperands) -> None:
    """Leave a step's operands on the tape, unless this backward pass is not after the weights' gradients."""
    if ctx.token_node is None or not compat.backward_will_reach(ctx.token_node):
        return
    backward_pass = compat.backward_pass_id()
    if backward_pass not in ctx.deferred:
        ctx.deferred[backward_pass] = DeferredWeightGrads(ctx.training.backend, ctx.training.problem)
    ctx.deferred[backward_pass].add(operands)


_apply_block = compat.bare_apply(_Block)
