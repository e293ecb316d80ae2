"""Decides when a STATM block runs on the whole-block kernels, and runs it there. Otherwise it composes the op."""

import importlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels.layers.time_space_attention import TimeSpaceAttention, frame_by_frame
from statm_kernels.memory import RingMemory, given_or_new
from statm_kernels.ops.block.problem import Problem, Weights
from statm_kernels.ops.block.training import Training
from statm_kernels.ops.time_space.op import MAX_SLOTS, MAX_WIDTH
from statm_kernels.runtime import backend
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.checks import expect_mask
from statm_kernels.runtime.fused_op import KERNEL_DTYPES, any_needs_grad
from statm_kernels.runtime.layout_cache import LayoutCache, Tensors, autocast_dtype
from statm_kernels.runtime.unmodified import is_unmodified

_PROJECTIONS = ("in_proj", "space_out", "time_out")
_NORMS = ("space_norm", "mlp_norm", "time_norm", "memory_norm")
_CPU_ROWS_AT_ONCE = 8192
_plans = LayoutCache()


def plan_for(block: Any, slots: Tensor, slot_mask: Tensor | None) -> "tuple[FusedBlock, Tensors] | None":
    """The fused form of this call, with the weights to give it. `slots` is a frame or a clip."""
    if torch.compiler.is_compiling() or block.fusion != "t+s":
        return None
    found = stock_weights(block)
    if found is None:
        return None
    weights, options = found
    plan = _plans.get((slots, slot_mask, *weights), options, _plan)
    # The kernels launch on the current card; the op, which a composed block calls, can switch.
    if plan is None or (plan.card is not None and plan.card != torch._C._cuda_getDevice()):
        return None
    return plan, weights


def stock_weights(block: Any) -> tuple[list[Tensor | None], tuple] | None:
    """None if a layer was replaced, wrapped or hooked: the kernels would not run it.

    This reads the modules' dictionaries, since attribute look-ups on them would take longer than the step.
    """
    parts = block._modules
    attention, mlp = parts["attention"], parts["mlp"]
    if not (is_unmodified(attention, TimeSpaceAttention) and is_unmodified(mlp, nn.Sequential)):
        return None
    if attention.temporal != "cs" or attention.dropout or len(mlp._modules) != 3:
        return None
    up, activation, down = mlp._modules.values()
    if not is_unmodified(activation, nn.ReLU):
        return None
    weights: list[Tensor | None] = []
    linears = (*map(attention._modules.get, _PROJECTIONS), up, down)
    eps = getattr(parts["space_norm"], "eps", None)
    for kind, layers in ((nn.Linear, linears), (nn.LayerNorm, map(parts.get, _NORMS))):
        for layer in layers:
            if layer is None:
                weights += (None, None)
            elif is_unmodified(layer, kind) and (kind is nn.Linear or layer.eps == eps):
                weights += (layer._parameters.get("weight"), layer._parameters.get("bias"))
            else:
                return None
    return weights, (attention.heads, block.norm == "pre", block.residual == "single", eps)


def _plan(tensors: Any, options: tuple) -> "FusedBlock | None":
    (slots, slot_mask, *weights), (heads, pre_norm, single_residual, eps) = tensors, options
    if not _are_regular(weights, 18 if pre_norm else 14 if single_residual else 16, slots.device):
        return None
    w, narrow = Weights(*weights), autocast_dtype(slots.device.type)
    (hidden, dim), width = w.up_weight.shape, w.space_weight.shape[1] // heads
    if not (_takes_dtypes(slots, w.in_weight.dtype, narrow, pre_norm) and _takes_shape(slots, dim, width)):
        return None
    backend_name = backend.choose(backend.requested, slots.device)
    if backend_name == "reference":
        return None
    if slot_mask is not None:
        expect_mask("slot_mask", slot_mask, "BN", slots if slots.ndim == 3 else slots[:, 0])
    sizes = len(slots), slots.shape[-2], dim, heads, width, hidden
    dtypes = slots.dtype, w.in_weight.dtype, narrow or slots.dtype, torch.float32 if narrow else slots.dtype
    problem = Problem(*sizes, pre_norm, single_residual, eps, slot_mask is not None, slots.device, *dtypes)
    return FusedBlock(problem, backend_name, slots, any_needs_grad(tensors))


def _are_regular(weights: list, count: int, device: torch.device) -> bool:
    """Whether there are just the first `count` weights, with the usual shapes, and stored alike."""
    if [x is not None for x in weights] != [index < count for index in range(len(weights))]:
        return False
    w = Weights(*weights)
    (hidden, dim), qkv = w.up_weight.shape, w.space_weight.shape[1]
    matrices = (6 * qkv, dim), (dim, qkv), (dim, qkv), (hidden, dim), (dim, hidden)
    shapes = [shape for matrix in matrices for shape in (matrix, matrix[:1])] + [(dim,)] * 8
    return all(
        (x.shape, x.dtype, x.device) == (shape, w.in_weight.dtype, device) and x.is_contiguous()
        for x, shape in zip(weights[:count], shapes, strict=False)
    )


def _takes_dtypes(slots: Tensor, weights: torch.dtype, narrow: torch.dtype | None, pre_norm: bool) -> bool:
    if not {slots.dtype, weights, narrow or weights} <= set(KERNEL_DTYPES if slots.is_cuda else [torch.float32]):
        return False
    return (slots.dtype == torch.float32 or not pre_norm) if narrow else slots.dtype == weights


def _takes_shape(slots: Tensor, dim: int, width: int) -> bool:
    if slots.ndim not in (3, 4) or slots.shape[-1] != dim or slots.stride(-1) != 1 or not slots.numel():
        return False
    return slots.shape[-2] <= MAX_SLOTS and width <= MAX_WIDTH and dim <= 1024


def _fits_one_kernel(p: Problem, backend_name: str) -> bool:
    """A Triton program keeps a sample's slots in registers."""
    return backend_name == "cpp" or (p.slots <= 32 and p.dim <= 128 and p.heads * p.width <= 256 and p.hidden <= 1024)


@lru_cache(64)
def _training(problem: Problem, backend_name: str, frames: int) -> Training:
    """Shared between layouts of the slots, so that all steps of a clip write on one tape."""
    return Training(problem, backend_name, frames)


class FusedBlock:
    """Each method returns None for a call that it leaves to the composed block."""

    def __init__(self, problem: Problem, backend_name: str, slots: Tensor, needs_grad: bool) -> None:
        p, self._needs_grad = problem, needs_grad
        self._problem, self._frame, self._is_clip = p, p.frame, slots.ndim == 4
        self.card = p.device.index if p.device.type == "cuda" else None
        self._frames = slots.shape[1] if self._is_clip else 1
        self._infers = not needs_grad and _fits_one_kernel(p, backend_name)
        self._training = None if p.pre_norm or p.single_residual else _training(p, backend_name, self._frames)
        kernels = importlib.import_module(f"statm_kernels.ops.block.{backend_name}_backend")
        strides = [stride if size > 1 else 0 for size, stride in zip(slots.shape, slots.stride(), strict=True)]
        clip_strides = (strides[0], strides[1] if self._is_clip else 0, strides[-2])

        @lru_cache(16)
        def rollout(steps: int, length: int) -> tuple[Callable, Callable[[], Tensor]]:
            shape = (p.batch, steps, p.slots, p.dim) if self._is_clip else (p.batch, p.slots, p.dim)
            return kernels.Rollout(p, clip_strides, self._frames, steps, length), Buffer(shape, p.out_dtype).allocator(
                p.device
            )

        self._rollout = rollout

    def step(
        self, slots: Tensor, memory: RingMemory | None, capacity: int | None, slot_mask: Tensor | None, weights: Tensors
    ) -> tuple[Tensor, RingMemory] | None:
        p, memory = self._problem, given_or_new(memory, capacity)
        if self._is_clip or not memory.takes(self._frame, p.dtype, p.device):
            return None
        slot_mask = None if slot_mask is None else slot_mask.contiguous()
        if self._infers and (memory.is_stream or not torch.is_grad_enabled()):
            memory = memory.with_room(self._frame, p.dtype, p.device, compact=True)
            ring = memory.stored()
            run, allocate = self._rollout(1, ring[0].shape[1])
            out = allocate()
            run(slots, ring, slot_mask, weights, out)
            torch.autograd.graph.increment_version(ring)
            return out, memory
        if self._training is None or memory.is_stream:
            return None
        memory.check_grad_mode(self._needs_grad)
        out, ring, tape = self._training.step(
            slots, memory.stored(), memory.next_length(), slot_mask, weights, memory.tape
        )
        return out, memory.successor(ring[0], ring[1], ring[2], tape)

    def sequence_parts(self) -> int:
        """A CPU takes a large batch of clips in parts, since large buffers are paged in anew at every call."""
        p = self._problem
        rows = p.batch * self._frames * p.slots
        return 1 if self.card is not None else min(p.batch, -(-rows // _CPU_ROWS_AT_ONCE))

    def sequence(self, clip: Tensor, capacity: int | None, slot_mask: Tensor | None, weights: Tensors) -> Tensor | None:
        if self._training is None or self._frames > MAX_SLOTS:
            return None
        window = min(self._frames, capacity or self._frames)
        return frame_by_frame(partial(self._training.clip, window, weights), clip, slot_mask)

    def rollout(
        self, clip: Tensor, steps: int, capacity: int | None, slot_mask: Tensor | None, weights: Tensors
    ) -> Tensor | None:
        if not self._infers:
            return None
        p, written = self._problem, self._frames + steps - 1
        length = min(written, capacity or written)
        run, allocate = self._rollout(steps, length)
        keys, values = torch.empty((2, *p.ring(length)), dtype=p.dtype, device=p.device)
        out, count = allocate(), torch.zeros(p.batch, dtype=torch.int64, device=p.device)
        run(clip, (keys, values, count), None if slot_mask is None else slot_mask.contiguous(), weights, out)
        return out
