"""Binds slot attention's Triton kernels to inputs of one layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton import JITFunction, cdiv

from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.ops.slot.triton_kernels import backward_kernel, forward_kernel, mean_kernel, sum_kernel
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_common import leading_strides
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded

# Enough to fill any GPU a few times over. It is a constant so that results do not depend on the GPU.
_PROGRAMS = 2048
_MAX_SPANS = 64  # per sample


class Tiling(NamedTuple):
    """The free choices of a launch. `bench/tilings.py` times the alternatives on any GPU."""

    tile: int  # positions per matmul
    warps: int
    stages: int  # of the pipeline that loads positions
    chunk: int  # columns per program


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`. It includes the fields of `Tiling`."""

    slots: int
    width: int  # of a query, key or value
    tied: bool  # the values are the keys
    normed: bool  # the kernels apply a layer norm to them
    has_slot_mask: bool
    returns_masks: bool
    training: bool
    operand: tl.dtype
    precision: str
    padded_slots: int
    padded_width: int
    block: int  # partial sums read at once
    norm_programs: int  # of `sum_kernel`
    tile: int
    warps: int
    stages: int
    chunk: int
    chunks: int
    fuses: bool  # the compiler may fuse multiplications with additions


def choose_tiling(slots: int, width: int, dtype: torch.dtype, backward: bool) -> Tiling:
    """Pick the tiles of the forward kernel, or of the backward kernel."""
    chunk = min(padded(width), 64)
    # Roughly the registers that a warp would need for its tile of positions. Past a point, warps share one small tile.
    pressure = padded(slots) // 16
    for doubles in (backward, dtype != torch.bfloat16, width > 64):
        pressure *= 2 if doubles else 1
    if pressure <= 2:
        return Tiling(tile=64, warps=4, stages=1, chunk=chunk)
    if pressure <= (4 if dtype == torch.float32 else 8) and slots <= 32:
        return Tiling(tile=16, warps=4, stages=1, chunk=chunk)
    if dtype == torch.float32 and backward and (slots > 32 or width > 64):
        chunk = min(chunk, 32)
    return Tiling(tile=16, warps=8, stages=1, chunk=chunk)


def _settings(inputs: Inputs, options: Options, training: bool, backward: bool) -> Settings:
    _, slots, width = inputs.q.shape
    dtype = inputs.q.dtype
    normed = inputs.norm_weight is not None
    tiling = choose_tiling(slots, width, dtype, backward)
    return Settings(
        slots=slots,
        width=width,
        tied=inputs.v is None,
        normed=normed,
        has_slot_mask=inputs.slot_mask is not None,
        returns_masks=options.return_masks,
        training=training or backward,
        # The weights of a slot that wins nothing would vanish in float16. TF32 has its digits and float32's range.
        operand=OPERAND_TYPES[torch.float32 if dtype == torch.float16 else dtype],
        precision=FULL_PRECISION if dtype == torch.float32 else "tf32",
        padded_slots=padded(slots),
        padded_width=padded(width),
        block=min(32, 2048 // padded(width)),
        norm_programs=2 * cdiv(width, 16) if normed else 0,
        fuses=backward,  # fused in some lanes only, they would round equal slots differently
        chunks=cdiv(width, tiling.chunk),
        **tiling._asdict(),
    )


def _span_launch(
    kernel: JITFunction, inputs: Inputs, options: Options, settings: Settings, more_pointers: list[torch.dtype]
) -> tuple[Launch, int]:
    """The launch of a kernel over spans of positions, and the number of spans in a sample."""
    batch, positions, width = inputs.k.shape
    tiles = max(1, cdiv(positions, settings.tile))
    wanted_spans = min(tiles, _MAX_SPANS, cdiv(_PROGRAMS, max(batch, 1) * settings.chunks))
    span_size = cdiv(tiles, wanted_spans) * settings.tile
    spans = cdiv(positions, span_size)
    pointers = [*[inputs.q.dtype] * 5, torch.bool, *more_pointers]  # `Inputs` come first
    strides = [(0, 0) if x is None else leading_strides(x, 2) for x in (inputs.q, inputs.k, inputs.v)]
    mask_stride = 0 if inputs.slot_mask is None else inputs.slot_mask.stride(0)
    scalars = [mask_stride, positions, span_size, *options.numbers(width)]
    return Launch(kernel, batch * spans * settings.chunks, pointers, strides, scalars, settings), spans


class Kernels:
    """The launches for one layout of the inputs. Each way, one goes over the spans, and a second adds them up."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        batch, slots, width = inputs.q.shape
        dtype = inputs.q.dtype
        device = inputs.q.device
        total_epsilon = options.numbers(width).total_epsilon
        self._returns_masks = options.return_masks

        settings = _settings(inputs, options, training, backward=False)
        self.forward_launch, spans = _span_launch(forward_kernel, inputs, options, settings, [dtype, torch.float32])
        self._new_forward_sums = Buffer((batch * spans, slots, width + 1), torch.float32).allocator(device)
        settings = replace(settings, warps=4)
        pointers = [*[dtype] * 3, torch.float32, torch.float32]
        self.mean_launch = Launch(mean_kernel, batch * slots, pointers, [], [spans, total_epsilon], settings)

        settings = _settings(inputs, options, training, backward=True)
        pointers = [*[dtype] * 4, torch.float32, torch.float32]
        self.backward_launch, spans = _span_launch(backward_kernel, inputs, options, settings, pointers)
        self._new_backward_sums = Buffer((batch * spans, slots + 2, width), torch.float32).allocator(device)
        settings = replace(settings, warps=4)
        programs = settings.norm_programs + batch * slots
        self.sum_launch = Launch(sum_kernel, programs, [*[dtype] * 3, torch.float32], [], [batch, spans], settings)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the means, the masks if asked, and in training what `backward` needs."""
        named = Inputs._make(inputs)
        masks = outputs[1] if self._returns_masks else None
        partial_sums = self._new_forward_sums()
        self.forward_launch((*inputs, masks, partial_sums))
        self.mean_launch((outputs[0], named.norm_weight, named.norm_bias, partial_sums, saved[0] if saved else None))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`."""
        grads = Inputs._make(grad_inputs)
        grad_masks = grad_outputs[1] if self._returns_masks else None
        partial_sums = self._new_backward_sums()
        self.backward_launch((*inputs, grad_outputs[0], grad_masks, grads.k, grads.v, saved[0], partial_sums))
        self.sum_launch((grads.q, grads.norm_weight, grads.norm_bias, partial_sums))
