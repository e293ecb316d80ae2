"""Binds slot attention's Triton kernels to inputs of one layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.ops.slot.op import row_pitch
from statm_kernels.ops.slot.triton_fold import fold_kernel
from statm_kernels.ops.slot.triton_kernels import backward_kernel, forward_kernel
from statm_kernels.ops.slot.triton_sums import mean_kernel, norm_grad_kernel, query_grad_kernel
from statm_kernels.runtime import compat, first_use, tuning
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import leading_strides
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded


class Tiling(NamedTuple):
    """The free choices of a kernel over positions. `launch_table/slot.toml` makes them."""

    tile: int  # positions per matmul
    chunk: int  # columns per matmul, at most
    warps: int
    stages: int  # of the pipeline that loads the features
    programs: int  # to aim for, by cutting each sample into spans
    min_programs: int = 256  # with fewer, several programs share a span's chunks


class Division(NamedTuple):
    """How programs share out a pass over the positions. It chooses no binary."""

    span_size: int  # positions of a program
    own_chunks: int  # chunks of columns that it writes


@dataclass(frozen=True)
class SpanSettings:
    """The `s` of the kernels over positions."""

    slots: int
    width: int  # of a query, key or value
    pitch: int  # of a row of partial sums
    tied: bool  # the values are the keys
    normed: bool  # the kernels apply a layer norm to them
    has_slot_mask: bool
    returns_masks: bool
    operand: tl.dtype
    precision: str
    padded_slots: int
    tile: int
    chunk: int
    chunks: int
    vector: int  # features that a thread loads at once
    prefolded: bool  # `fold_kernel` runs first
    tile_stages: int  # of the loop over tiles
    chunk_stages: int  # of the loops over chunks
    warps: int
    fuses: bool  # the compiler may fuse multiplications with additions


@dataclass(frozen=True)
class SumSettings:
    """The `s` of the kernels that add up rows."""

    slots: int
    width: int
    pitch: int
    normed: bool
    has_slot_mask: bool
    training: bool
    rows: int  # that are read at once
    columns: int  # per program
    parts: int  # programs that cover the width
    warps: int
    fuses: bool = False


@dataclass(frozen=True)
class FoldSettings:
    """The `s` of `fold_kernel`."""

    slots: int
    width: int
    pitch: int
    padded_width: int
    normed: bool
    has_slot_mask: bool
    backward: bool
    warps: int


def _operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """The weights of a slot that wins nothing would vanish in float16. TF32 has its digits and float32's range."""
    return torch.float32 if dtype == torch.float16 else dtype


def _mask_stride(inputs: Inputs) -> int:
    return 0 if inputs.slot_mask is None else inputs.slot_mask.stride(0)


def _tiling(inputs: Inputs, options: Options, backward: bool) -> Tiling:
    _, slots, width = inputs.q.shape
    exact = inputs.q.dtype == torch.float32 and not compat.matmul_uses_tf32()
    matmul = "bfloat16" if inputs.q.dtype == torch.bfloat16 else "float32" if exact else "tf32"
    name = "slot_backward" if backward else "slot_forward"
    aligned = width % 4 == 0
    masks = bool(options.return_masks)
    return Tiling(**tuning.lookup(name, matmul=matmul, slots=slots, width=width, aligned=aligned, masks=masks))


def _span_settings(inputs: Inputs, options: Options, tiling: Tiling, backward: bool) -> SpanSettings:
    _, slots, width = inputs.q.shape
    dtype = inputs.q.dtype
    chunk = min(tiling.chunk, max(padded(width), 32))  # warps could not share out 16 columns, and would spill
    chunks = cdiv(width, chunk)
    return SpanSettings(
        slots=slots,
        width=width,
        pitch=row_pitch(width),
        tied=inputs.v is None,
        normed=inputs.norm_weight is not None,
        has_slot_mask=inputs.slot_mask is not None,
        returns_masks=options.return_masks,
        operand=OPERAND_TYPES[_operand_dtype(dtype)],
        precision=FULL_PRECISION if dtype == torch.float32 else "tf32",
        padded_slots=padded(slots),
        tile=tiling.tile,
        chunk=chunk,
        chunks=chunks,
        vector=16 // dtype.itemsize,
        prefolded=chunks > 1 and (backward or inputs.norm_weight is not None),
        # Only the innermost loop is pipelined.
        tile_stages=tiling.stages if chunks == 1 else 1,
        chunk_stages=1 if chunks == 1 else tiling.stages,
        warps=tiling.warps,
        fuses=backward,  # fused in some lanes only, they would round equal slots differently
    )


def _divide(batch: int, positions: int, chunks: int, tiling: Tiling) -> Division:
    if first_use.current_trial():
        # The check's input is small, and must still take each loop more than once, as large inputs do.
        return Division(span_size=2 * tiling.tile, own_chunks=cdiv(chunks, 2))
    tiles = max(1, cdiv(positions, tiling.tile))
    wanted_spans = max(1, tiling.programs // max(batch, 1))
    wanted_parts = max(1, tiling.min_programs // max(batch * tiles, 1))
    return Division(span_size=cdiv(tiles, wanted_spans) * tiling.tile, own_chunks=cdiv(chunks, wanted_parts))


def _step(settings: SumSettings) -> int:
    """The rows that a sum reads at a time. The check has few, so it takes them singly to go round the loop."""
    return 1 if first_use.current_trial() else settings.rows


def _sum_settings(name: str, inputs: Inputs, training: bool) -> SumSettings:
    _, slots, width = inputs.q.shape
    choice = tuning.lookup(name, width=width)
    return SumSettings(
        slots=slots,
        width=width,
        pitch=row_pitch(width),
        normed=inputs.norm_weight is not None,
        has_slot_mask=inputs.slot_mask is not None,
        training=training,
        parts=cdiv(width, choice["columns"]),
        **choice,
    )


def _fold_launch(inputs: Inputs, options: Options, backward: bool) -> Launch:
    batch, slots, width = inputs.q.shape
    dtype = inputs.q.dtype
    settings = FoldSettings(
        slots=slots,
        width=width,
        pitch=row_pitch(width),
        padded_width=padded(width),
        normed=inputs.norm_weight is not None,
        has_slot_mask=inputs.slot_mask is not None,
        backward=backward,
        **tuning.lookup("slot_fold", width=width),
    )
    pointers = [*[dtype] * 3, torch.bool, dtype, torch.float32, _operand_dtype(dtype), torch.float32]
    scalars = [_mask_stride(inputs), options.numbers(width).total_epsilon]
    return Launch(fold_kernel, batch * slots, pointers, [leading_strides(inputs.q, 2)], scalars, settings)


class _Pass:
    """One pass over the positions, forward or backward.

    Attributes:
        launches: `fold_kernel`'s if it is needed, and then that of the kernel over positions.
        spans: in each sample.
    """

    def __init__(self, inputs: Inputs, options: Options, backward: bool) -> None:
        batch, positions, width = inputs.k.shape
        slots = inputs.q.shape[1]
        dtype = inputs.q.dtype
        device = inputs.q.device
        tiling = _tiling(inputs, options, backward)
        settings = _span_settings(inputs, options, tiling, backward)
        division = _divide(batch, positions, settings.chunks, tiling)
        self.spans = cdiv(positions, division.span_size)
        programs = batch * self.spans * cdiv(settings.chunks, division.own_chunks)

        kernel = backward_kernel if backward else forward_kernel
        own_pointers = [*[dtype] * 4, torch.float32] if backward else [dtype]
        pointers = [*[dtype] * 5, torch.bool, *own_pointers, _operand_dtype(dtype), torch.float32, torch.float32]
        strides = [(0, 0) if x is None else leading_strides(x, 2) for x in (inputs.q, inputs.k, inputs.v)]
        scalars = [_mask_stride(inputs), positions, *division, *options.numbers(width)]
        self._launch = Launch(kernel, programs, pointers, strides, scalars, settings)
        self._fold = _fold_launch(inputs, options, backward) if settings.prefolded else None
        self.launches = [launch for launch in (self._fold, self._launch) if launch is not None]
        self._new_factors = Buffer((batch, slots, 2, settings.pitch), _operand_dtype(dtype)).allocator(device)
        self._new_offsets = Buffer((batch, slots, 2), torch.float32).allocator(device)
        self._new_sums = Buffer((batch, self.spans, slots, settings.pitch), torch.float32).allocator(device)

    def __call__(
        self, inputs: Tensors, own: Tensors, grad_means: Tensor | None = None, saved: Tensor | None = None
    ) -> Tensor:
        """The partial sums. `own` are the kernel's tensors between the inputs and `factors`."""
        factors = offsets = None
        if self._fold is not None:
            q, _, _, norm_weight, norm_bias, slot_mask = inputs
            factors = self._new_factors()
            offsets = self._new_offsets()
            self._fold((q, norm_weight, norm_bias, slot_mask, grad_means, saved, factors, offsets))
        partial_sums = self._new_sums()
        self._launch((*inputs, *own, factors, offsets, partial_sums))
        return partial_sums


class Kernels:
    """The launches for one layout of the inputs. Each way there is a pass over the positions, and then its sums.

    Attributes:
        forward_launches, backward_launches: in the order in which they run.
    """

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        self._returns_masks = options.return_masks
        self._plan_forward(inputs, options, training)
        if training:
            self._plan_backward(inputs, options)

    def _plan_forward(self, inputs: Inputs, options: Options, training: bool) -> None:
        batch, slots, width = inputs.q.shape
        self._forward_pass = _Pass(inputs, options, backward=False)
        settings = _sum_settings("slot_span_sum", inputs, training)
        pointers = [*[inputs.q.dtype] * 3, *[torch.float32] * 2]
        scalars = [self._forward_pass.spans, _step(settings), options.numbers(width).total_epsilon]
        self._mean = Launch(mean_kernel, batch * slots * settings.parts, pointers, [], scalars, settings)
        self.forward_launches = [*self._forward_pass.launches, self._mean]

    def _plan_backward(self, inputs: Inputs, options: Options) -> None:
        batch, slots, width = inputs.q.shape
        dtype = inputs.q.dtype
        self._backward_pass = _Pass(inputs, options, backward=True)
        settings = _sum_settings("slot_span_sum", inputs, training=True)
        programs = batch * slots * settings.parts
        pointers = [*[dtype] * 3, torch.bool, *[dtype] * 2, *[torch.float32] * 3]
        strides = [leading_strides(inputs.q, 2)]
        total_epsilon = options.numbers(width).total_epsilon
        scalars = [_mask_stride(inputs), self._backward_pass.spans, _step(settings), total_epsilon]
        self._query_grad = Launch(query_grad_kernel, programs, pointers, strides, scalars, settings)
        self.backward_launches = [*self._backward_pass.launches, self._query_grad]

        if inputs.norm_weight is not None:
            self._new_norm_terms = Buffer((batch, slots, 2, width), torch.float32).allocator(inputs.q.device)
            settings = _sum_settings("slot_norm_sum", inputs, training=True)
            pointers = [dtype, dtype, torch.float32]
            scalars = [batch * slots, _step(settings)]
            self._norm_grad = Launch(norm_grad_kernel, 2 * settings.parts, pointers, [], scalars, settings)
            self.backward_launches.append(self._norm_grad)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the means, the masks if asked, and in training what `backward` needs."""
        _, _, _, norm_weight, norm_bias, _ = inputs
        masks = outputs[1] if self._returns_masks else None
        partial_sums = self._forward_pass(inputs, (masks,))
        self._mean((outputs[0], norm_weight, norm_bias, partial_sums, saved[0] if saved else None))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        q, _, _, norm_weight, norm_bias, slot_mask = inputs
        grads = Inputs._make(grad_inputs)
        means = saved[0]
        grad_means = grad_outputs[0]
        grad_masks = grad_outputs[1] if self._returns_masks else None
        partial_sums = self._backward_pass(inputs, (grad_means, grad_masks, grads.k, grads.v, means), grad_means, means)
        norm_terms = None if norm_weight is None else self._new_norm_terms()
        self._query_grad((q, norm_weight, norm_bias, slot_mask, grad_means, grads.q, means, partial_sums, norm_terms))
        if norm_terms is not None:
            self._norm_grad((grads.norm_weight, grads.norm_bias, norm_terms))
