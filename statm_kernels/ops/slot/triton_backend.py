"""Binds the Triton kernels to inputs of one layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from statm_kernels.ops.slot.arguments import Inputs, Options
from statm_kernels.ops.slot.triton_kernels import backward_kernel, forward_kernel, mean_kernel, sum_kernel
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import FULL_PRECISION, OPERAND_TYPES, Launch, padded

# Enough to fill any card a few times over. It is a constant so that results do not depend on the card.
_PROGRAMS = 2048


class Tiling(NamedTuple):
    tile: int  # positions per matrix product
    warps: int
    stages: int
    chunk: int  # columns per program


@dataclass(frozen=True)
class Settings:
    slots: int
    width: int
    tied: bool
    normed: bool
    masked: bool
    masks: bool
    training: bool
    operand: Any
    precision: str
    all_rows: int
    columns: int
    block: int  # partial results read at once
    norm_programs: int
    tile: int
    warps: int
    stages: int
    chunk: int
    chunks: int
    fuses: bool  # multiplications with additions


def choose_tiling(slots: int, width: int, dtype: torch.dtype, backward: bool) -> Tiling:
    chunk = min(padded(width), 64)
    # Roughly the registers that a warp would need for its tile of positions. Past a point, warps share one small tile.
    load = (
        padded(slots) // 16 * (2 if backward else 1) * (1 if dtype == torch.bfloat16 else 2) * (2 if width > 64 else 1)
    )
    if load <= 2:
        return Tiling(64, 4, 1, chunk)
    if load <= (4 if dtype == torch.float32 else 8) and slots <= 32:
        return Tiling(16, 4, 1, chunk)
    return Tiling(
        16, 8, 1, min(chunk, 32) if dtype == torch.float32 and backward and (slots > 32 or width > 64) else chunk
    )


def _settings(inputs: Inputs, options: Options, training: bool, backward: bool) -> Settings:
    (_, slots, width), dtype, normed = inputs.q.shape, inputs.q.dtype, inputs.norm_weight is not None
    tiling = choose_tiling(slots, width, dtype, backward)
    return Settings(
        slots=slots,
        width=width,
        tied=inputs.v is None,
        normed=normed,
        masked=inputs.slot_mask is not None,
        masks=options.return_masks,
        training=training or backward,
        # The weights of a slot that wins nothing would vanish in float16. TF32 has its digits and float32's range.
        operand=OPERAND_TYPES[torch.float32 if dtype == torch.float16 else dtype],
        precision=FULL_PRECISION if dtype == torch.float32 else "tf32",
        all_rows=padded(slots),
        columns=padded(width),
        block=min(32, 2048 // padded(width)),
        norm_programs=2 * cdiv(width, 16) * normed,
        fuses=backward,  # fused in some lanes only, they would round equal slots differently
        chunks=cdiv(width, tiling.chunk),
        **tiling._asdict(),
    )


class Kernels:
    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        (batch, slots, width), positions, dtype = inputs.q.shape, inputs.k.shape[1], inputs.q.dtype
        numbers = options.numbers(width)
        strides = [(0, 0) if x is None else tuple(x.stride(i) * (x.shape[i] > 1) for i in (0, 1)) for x in inputs[:3]]
        mask_stride = 0 if inputs.slot_mask is None else inputs.slot_mask.stride(0)
        self._masks = options.return_masks

        def main_launch(kernel: Any, backward: bool, pointers: list[torch.dtype]) -> tuple[Launch, Settings, int]:
            settings = _settings(inputs, options, training, backward)
            tiles = max(1, cdiv(positions, settings.tile))
            span = cdiv(tiles, min(tiles, 64, cdiv(_PROGRAMS, max(batch, 1) * settings.chunks))) * settings.tile
            scalars, parts = [mask_stride, positions, span, *numbers], cdiv(positions, span)
            launch = Launch(
                kernel,
                batch * parts * settings.chunks,
                [*[dtype] * 5, torch.bool, *pointers],
                strides,
                scalars,
                settings,
            )
            return launch, replace(settings, warps=4), parts

        self.forward_launch, settings, parts = main_launch(forward_kernel, False, [dtype, torch.float32])
        pointers = [*[dtype] * 3, torch.float32, torch.float32]
        self.mean_launch = Launch(mean_kernel, batch * slots, pointers, [], [parts, numbers[2]], settings)
        self._sums = Buffer((batch * parts, slots, width + 1), torch.float32).allocator(inputs.q.device)
        self.backward_launch, settings, parts = main_launch(backward_kernel, True, [*[dtype] * 4, *pointers[3:]])
        programs = settings.norm_programs + batch * slots
        self.sum_launch = Launch(sum_kernel, programs, [*[dtype] * 3, torch.float32], [], [batch, parts], settings)
        self._grads = Buffer((batch * parts, slots + 2, width), torch.float32).allocator(inputs.q.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], kept: list[Tensor]) -> None:
        partial = self._sums()
        self.forward_launch((*inputs, outputs[1] if self._masks else None, partial))
        self.mean_launch((outputs[0], inputs[3], inputs[4], partial, kept[0] if kept else None))

    def backward(
        self, inputs: Tensors, kept: Sequence[Tensor], output_grads: list[Tensor], input_grads: Tensors
    ) -> None:
        d_q, d_k, d_v, d_norm_weight, d_norm_bias, _ = input_grads
        partial = self._grads()
        self.backward_launch((*inputs, output_grads[0], output_grads[-1], d_k, d_v, kept[0], partial))
        self.sum_launch((d_q, d_norm_weight, d_norm_bias, partial))
