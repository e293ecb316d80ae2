"""The Triton kernels of `bias_relu`, which see `x` as a contiguous matrix [rows, columns]. A program takes one tile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from statm_kernels.ops.convolution.bias_relu import WORD_BITS, Inputs, Options
from statm_kernels.runtime import tuning
from statm_kernels.runtime.buffers import Buffer
from statm_kernels.runtime.layout_cache import Tensors
from statm_kernels.runtime.triton_launch import Launch


@dataclass(frozen=True)
class Settings:
    """The kernels' `s`."""

    rows: int  # of a tile
    warps: int
    training: bool
    width: int = 2 * WORD_BITS  # of a tile
    word_bits: int = WORD_BITS


class _Tile(NamedTuple):
    """Where a program's values are, [rows, width], and the words that hold their bits, [rows, width / word_bits]."""

    row_block: tl.tensor
    column: tl.tensor
    has_column: tl.tensor
    offsets: tl.tensor
    exist: tl.tensor
    word_offsets: tl.tensor
    words_exist: tl.tensor


@triton.jit
def _locate(columns: tl.tensor, rows: tl.tensor, s: tl.constexpr) -> _Tile:
    column_blocks = tl.cdiv(columns.to(tl.int32), s.width)
    row_block = (tl.program_id(0) // column_blocks).to(tl.int64)
    first_column = tl.program_id(0) % column_blocks * s.width
    row = row_block * s.rows + tl.arange(0, s.rows)[:, None]
    column = first_column + tl.arange(0, s.width)[None, :]
    word = first_column // s.word_bits + tl.arange(0, s.width // s.word_bits)[None, :]
    words = tl.cdiv(columns, s.word_bits)
    has_row = row < rows
    has_column = column < columns
    offsets = row * columns + column
    return _Tile(
        row_block, column, has_column, offsets, has_row & has_column, row * words + word, has_row & (word < words)
    )


@triton.jit
def forward_kernel(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, words: tl.tensor, strides: tl.tuple, rows: tl.tensor, s: tl.constexpr
) -> None:
    """Write `out`, and in training `words`."""
    tile = _locate(strides[0], rows, s)
    biased = tl.load(x + tile.offsets, tile.exist, other=0.0).to(tl.float32)
    biased += tl.load(bias + tile.column, tile.has_column, other=0.0).to(tl.float32)
    is_off = biased <= 0  # so that a NaN passes
    tl.store(out + tile.offsets, tl.where(is_off, 0.0, biased), tile.exist)
    if s.training:
        bits = tl.where(is_off, 0, 1 << (tl.arange(0, s.width) % s.word_bits)[None, :])
        packed = tl.sum(tl.reshape(bits, (s.rows, s.width // s.word_bits, s.word_bits)), 2)
        tl.store(words + tile.word_offsets, packed, tile.words_exist)


@triton.jit
def backward_kernel(
    grad_output: tl.tensor,
    words: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    s: tl.constexpr,
) -> None:
    """Write `grad_x`, and `partial_sums`, [row blocks, columns]: each tile's share of the bias's gradient."""
    tile = _locate(strides[0], rows, s)
    grad = tl.load(grad_output + tile.offsets, tile.exist, other=0.0).to(tl.float32)
    packed = tl.load(words + tile.word_offsets, tile.words_exist, other=0)
    bits = tl.reshape(packed[:, :, None] & 1 << tl.arange(0, s.word_bits)[None, None, :], (s.rows, s.width))
    grad = tl.where(bits == 0, 0.0, grad)
    tl.store(grad_x + tile.offsets, grad, tile.exist)
    tl.store(partial_sums + tile.row_block * strides[0] + tile.column, tl.sum(grad, 0, keep_dims=True), tile.has_column)


class Kernels:
    """The launches for one layout of the inputs."""

    def __init__(self, inputs: Inputs, options: Options, training: bool) -> None:
        rows, columns = inputs.matrix_shape
        dtype = inputs.x.dtype
        settings = Settings(**tuning.lookup("bias_relu", dtype=dtype), training=training)
        row_blocks = math.ceil(rows / settings.rows)
        programs = row_blocks * math.ceil(columns / settings.width)
        forward_pointers = [dtype, dtype, dtype, torch.int32]
        backward_pointers = [dtype, torch.int32, dtype, torch.float32]
        self.forward_launch = Launch(forward_kernel, programs, forward_pointers, [(columns,)], [rows], settings)
        self.backward_launch = Launch(backward_kernel, programs, backward_pointers, [(columns,)], [rows], settings)
        self._new_partial_sums = Buffer((row_blocks, *inputs.bias.shape), torch.float32).allocator(inputs.x.device)

    def forward(self, inputs: Tensors, outputs: list[Tensor], saved: list[Tensor]) -> None:
        """Write the output, and in training its bits."""
        words = saved[0] if saved else None
        self.forward_launch((*inputs, *outputs, words))

    def backward(
        self, inputs: Tensors, saved: Sequence[Tensor], grad_outputs: list[Tensor], grad_inputs: Tensors
    ) -> None:
        """Write `grad_inputs`, which are in the order of `Inputs`. It does not read `inputs`."""
        grads = Inputs._make(grad_inputs)
        partial_sums = self._new_partial_sums()
        self.backward_launch((*grad_outputs, *saved, grads.x, partial_sums))
        grads.bias.copy_(partial_sums.sum(0))
