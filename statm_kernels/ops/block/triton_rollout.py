"""Binds the inference kernels to one problem, and launches them step by step."""

from operator import itemgetter

import torch
from torch import Tensor

from statm_kernels.ops.block.problem import Problem, Weights
from statm_kernels.ops.block.triton_inference import (
    FINISH,
    FIRST_STEP,
    LATER_STEP,
    attention_kernel,
    mlp_kernel,
    remember_kernel,
)
from statm_kernels.ops.block.triton_settings import BRANCHES, plan_step
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch

# The places in `Weights` of those that each kernel takes. Its parameters have their names.
_REMEMBER_WEIGHTS, _ATTENTION_WEIGHTS, _MLP_WEIGHTS = (
    itemgetter(*(Weights._fields.index(name) for name in kernel.arg_names if name in Weights._fields))
    for kernel in (remember_kernel, attention_kernel, mlp_kernel)
)


class Rollout:
    """A `RolloutKernel` that observes `frames` frames and predicts `steps`, with a ring of `length` positions.

    `clip_strides` are those of sample, frame and slot.
    """

    def __init__(self, problem: Problem, clip_strides: tuple[int, ...], frames: int, steps: int, length: int) -> None:
        (attention, head_groups), (mlp, mlp_groups) = plan_step(problem)
        batch, dtype, eps = problem.batch, problem.dtype, problem.eps
        last_frame = frames - 1
        first_frame = max(frames - length, 0)  # the ring would forget earlier ones before the first prediction
        ring = [dtype, dtype, torch.int64]
        weights = [problem.weight_dtype] * len(Weights._fields)
        self._fed_back_steps = steps - 1

        remembered = batch * (last_frame - first_frame)
        pointers = [*ring, dtype, problem.slot_dtype, *_REMEMBER_WEIGHTS(weights)]
        scalars = [first_frame, last_frame, length, eps]
        self.remember = Launch(remember_kernel, remembered, pointers, [clip_strides], scalars, attention)

        def attention_launch(phase: int, branches: int, groups: int) -> Launch:
            pointers = [*ring, dtype, torch.float32, problem.slot_dtype, torch.bool, problem.out_dtype]
            pointers += _ATTENTION_WEIGHTS(weights)
            scalars = [phase, groups, batch, last_frame, steps, length, problem.head_dim**-0.5, eps]
            return Launch(attention_kernel, batch * branches * groups, pointers, [clip_strides], scalars, attention)

        self.first_attention = attention_launch(FIRST_STEP.value, BRANCHES, head_groups)
        self._later_attention = attention_launch(LATER_STEP.value, BRANCHES, head_groups)
        self._finish = attention_launch(FINISH.value, branches=1, groups=1)

        pointers = [dtype, torch.float32, torch.int64, *_MLP_WEIGHTS(weights)]
        self.mlp = Launch(mlp_kernel, batch * mlp_groups, pointers, [], [mlp_groups, eps], mlp)

        frame_size = problem.slots * problem.dim
        scratch = max(remembered * frame_size, batch * attention.scratch_size)
        self._new_scratch = Buffer((scratch,), dtype).allocator(problem.device)
        self._new_residuals = Buffer((batch, 2, frame_size), torch.float32).allocator(problem.device)

    def __call__(self, clip: Tensor, ring: Tensors, slot_mask: Tensor | None, weights: Tensors, out: Tensor) -> None:
        _, _, counts = ring
        scratch = self._new_scratch()
        residuals = self._new_residuals()
        for_attention = (*ring, scratch, residuals, clip, slot_mask, out, *_ATTENTION_WEIGHTS(weights))
        for_mlp = (scratch, residuals, counts, *_MLP_WEIGHTS(weights))

        self.remember((*ring, scratch, clip, *_REMEMBER_WEIGHTS(weights)))
        self.first_attention(for_attention)
        self.mlp(for_mlp)
        for _ in range(self._fed_back_steps):
            self._later_attention(for_attention)
            self.mlp(for_mlp)
        self._finish(for_attention)
