"""`FusedBlock`, which runs a `STATM` block's step, sequence or rollout on the whole-block kernels."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from statm_kernels.layers.clips import with_frames_in_batch
from statm_kernels.memory import Ring, RingMemory
from statm_kernels.ops.block.interface import load_backend
from statm_kernels.ops.block.problem import Problem
from statm_kernels.ops.block.training import Training
from statm_kernels.ops.time_space.op import MAX_SLOTS
from statm_kernels.runtime import paths, tuning
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors

T = TypeVar("T")

_NO_RING = (None, None, None)
_NO_TRAINING = 'sequences and training are fused only with norm="post" and residual="per_branch", and not on a stream'
_NO_INFERENCE = "the launch table does not fuse inference at this size"


class _Inference(NamedTuple):
    """The inference kernels for one number of steps and one length of the ring."""

    run: Callable[[Tensor, Ring, Tensor | None, Tensors, Tensor], None]  # slots, ring, slot_mask, weights, out
    new_output: Callable[[], Tensor]


class FusedBlock:
    """The kernels for one layout of a block's inputs and weights; see `statm_fusion.plan_for`.

    There are two forms. Inference kernels have their own matmuls, and write the ring in place. Training is a few
    kernels around matmuls, as one autograd node; it also serves inference on blocks too large for the first. A method
    returns None for a call that neither form takes, and the block then calls its sublayers.

    Args:
        problem: the sizes, dtypes and variant.
        kernels: "triton" or "cpp".
        slots: an example of the input: a frame, [B, N, D], or a clip, [B, T, N, D].
        needs_grad: whether the slots or any weight needs a gradient.
        max_rows: the most slots, over all frames, that one call of `sequence` should take; None for any number.
    """

    def __init__(self, problem: Problem, kernels: str, slots: Tensor, needs_grad: bool, max_rows: int | None) -> None:
        self.gpu_index = problem.device.index if problem.device.type == "cuda" else None
        self._problem = problem
        self._kernels = kernels
        self._needs_grad = needs_grad
        self._max_rows = max_rows
        self._frame_shape = problem.frame
        self._is_clip = slots.ndim == 4
        self._frames = slots.shape[1] if self._is_clip else 1
        self._clip_strides = _clip_strides(slots if self._is_clip else slots[:, None])
        self._has_inference = not needs_grad and load_backend(kernels).fuses_inference(problem)
        self._inference = lru_cache(16)(self._make_inference)
        has_training = not (problem.pre_norm or problem.single_residual)
        self._training = _shared_training(problem, kernels, self._frames) if has_training else None

    def step(
        self, slots: Tensor, memory: RingMemory, slot_mask: Tensor | None, weights: Tensors
    ) -> tuple[Tensor, RingMemory] | None:
        """`STATM.forward`."""
        problem = self._problem
        if self._is_clip or not memory.has_layout(self._frame_shape, problem.dtype, problem.device):
            paths.note_for_caller("composed", "the memory has another shape, dtype or device than the kernels write")
            return None
        if slot_mask is not None:
            slot_mask = slot_mask.contiguous()

        if self._has_inference and (memory.is_stream or not torch.is_grad_enabled()):
            memory = memory.with_room(self._frame_shape, problem.dtype, problem.device, compact=True)
            ring = memory.stored()
            run, new_output = self._inference(1, ring.length)
            out = new_output()
            self._run("block_step", run, slots, ring, slot_mask, weights, out)
            increment_version(ring)  # autograd cannot see the kernel's write
            return out, memory

        if self._training is None or memory.is_stream:
            paths.note_for_caller("composed", _NO_TRAINING if self._needs_grad else _NO_INFERENCE)
            return None
        memory.check_grad_mode(self._needs_grad)
        old_ring = memory.stored() if memory.has_shape else _NO_RING
        arguments = (slots, old_ring, memory.next_length(), slot_mask, weights, memory.tape)
        out, new_ring, tape = self._run("block_training_step", self._training.step, *arguments)
        return out, memory.successor(Ring._make(new_ring), tape)

    def sequence_parts(self) -> int:
        """Into how many parts to split a batch of clips, so that each is within `max_rows`."""
        if self._max_rows is None:
            return 1
        rows = self._problem.batch * self._frames * self._problem.slots
        return min(self._problem.batch, math.ceil(rows / self._max_rows))

    def sequence(self, clip: Tensor, capacity: int | None, slot_mask: Tensor | None, weights: Tensors) -> Tensor | None:
        """`STATM.sequence`."""
        if self._training is None:
            paths.note_for_caller("composed", _NO_TRAINING)
            return None
        # A slot's frames attend to one another on the kernel for a frame's slots, and so have its limit.
        if self._frames > MAX_SLOTS:
            paths.note_for_caller("composed", f"a fused sequence has at most {MAX_SLOTS} frames")
            return None
        window = min(self._frames, capacity or self._frames)
        run = partial(self._training.clip, window, weights)
        return self._run("block_sequence", with_frames_in_batch, run, clip, slot_mask)

    def rollout(
        self, clip: Tensor, steps: int, capacity: int | None, slot_mask: Tensor | None, weights: Tensors
    ) -> Tensor | None:
        """`STATM.rollout`."""
        if not self._has_inference:
            paths.note_for_caller("step by step", "gradients are needed" if self._needs_grad else _NO_INFERENCE)
            return None
        problem = self._problem
        frames_written = self._frames + steps - 1
        length = min(frames_written, capacity or frames_written)
        keys, values = torch.empty((2, *problem.ring(length)), dtype=problem.dtype, device=problem.device)
        counts = torch.zeros(problem.batch, dtype=torch.int64, device=problem.device)
        if slot_mask is not None:
            slot_mask = slot_mask.contiguous()
        run, new_output = self._inference(steps, length)
        out = new_output()
        self._run("block_rollout", run, clip, Ring(keys, values, counts), slot_mask, weights, out)
        return out

    def _run(self, name: str, kernels: Callable[..., T], *arguments: object) -> T:
        """Call `kernels`, under this name for `explain` and the profiler."""
        if not paths.is_watched():
            return kernels(*arguments)
        with paths.running(name, self._kernels):
            result = kernels(*arguments)
        paths.note_for_caller("fused")
        return result

    def _make_inference(self, steps: int, length: int) -> _Inference:
        problem = self._problem
        kernels = load_backend(self._kernels)
        leading = (problem.batch, steps) if self._is_clip else (problem.batch,)
        output = Buffer((*leading, problem.slots, problem.dim), problem.out_dtype)
        return _Inference(
            run=kernels.Rollout(problem, self._clip_strides, self._frames, steps, length),
            new_output=output.allocator(problem.device),
        )


def _clip_strides(clip: Tensor) -> tuple[int, ...]:
    """Of the batch, frame and slot axes. An axis of size 1 gets 0, since its stride is arbitrary."""
    return tuple(clip.stride(axis) if clip.shape[axis] > 1 else 0 for axis in range(3))


@lru_cache(64)
def _shared_training(problem: Problem, kernels: str, frames: int) -> Training:
    """One for all layouts of the slots, so that all steps of a clip collect their weight gradients together."""
    return Training(problem, kernels, frames)


# A `FusedBlock`'s own cache goes with it, when `statm_fusion` forgets its plans.
tuning.on_change(_shared_training.cache_clear)
