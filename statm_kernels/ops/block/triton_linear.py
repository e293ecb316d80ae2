"""Linear layers inside a kernel, on the few rows of one sample's slots. Operands and results are in memory.

With so few rows, each weight is used by one warp alone, so shared memory would only be a detour for it. In a tensor
core's operand, four threads share a row, and take `s.per_register` columns in turn. But a sum does not depend on the
order of its terms. So each of the four loads `s.per_load` consecutive columns, 16 bytes, and the columns of both
operands are renumbered to match. Triton then sees that the weights are in the right registers already. Where it does
not, as for odd sizes, they go through shared memory, with the same result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import dot

_MATMUL_ROWS = tl.constexpr(16)
_THREADS_PER_ROW = tl.constexpr(4)


class Matrix(NamedTuple):
    """A [rows, columns] array whose last stride is 1."""

    pointer: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    stride: tl.tensor


class Linear(NamedTuple):
    """A linear layer, or a part of one, and where its output goes."""

    weight: Matrix  # [outputs, inputs]
    bias: tl.tensor | None  # points to [outputs]
    output: Matrix  # [N, outputs]


@triton.jit
def load_tile(matrix: Matrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """`matrix[row, column]`, padded with zeros. The indices broadcast against each other."""
    inside = (row < matrix.rows) & (column < matrix.columns)
    return tl.load(matrix.pointer + (row * matrix.stride + column), inside, other=0.0)


@triton.jit
def store_tile(matrix: Matrix, row: tl.tensor, column: tl.tensor, value: tl.tensor) -> None:
    """`matrix[row, column] = value`, but for the padding."""
    inside = (row < matrix.rows) & (column < matrix.columns)
    tl.store(matrix.pointer + (row * matrix.stride + column), value, inside)


@triton.jit
def apply_linears(
    source: Matrix, layers: tl.tuple, outputs: tl.constexpr, inner: tl.constexpr, relu: tl.constexpr, s: tl.constexpr
) -> None:
    """Apply each of `layers`, which have one shape, to `source`, [N, inputs]. They share its loads.

    One matmul gives `outputs` columns of a result from `inner` columns of the source.
    """
    # Given more rows at once, Triton would deal them out to the warps too, and several warps would need each weight.
    slot = tl.arange(0, _MATMUL_ROWS)[:, None]
    blocks: tl.constexpr = s.padded_slots // _MATMUL_ROWS
    for first_output in range(0, layers[0].weight.rows, outputs):
        output = first_output + tl.arange(0, outputs)
        biases = [_load_bias(layer, output) for layer in layers]
        totals = biases * blocks  # for each block of slots, for each layer

        for first_input in range(0, source.columns, inner):
            # The weights are asked for first: the source passes through shared memory, and no load crosses a barrier.
            weights = [_load_weight(layer.weight, first_output, outputs, first_input, inner, s) for layer in layers]
            sources = ()
            for block in tl.static_range(blocks):
                source_block = _load_source(source, block * _MATMUL_ROWS + slot, first_input, inner, s)
                sources += (source_block,)  # type: ignore[assignment]  # Triton takes no annotation for a tuple
            updated = ()
            for index in tl.static_range(len(totals)):
                product = dot(sources[index // len(biases)], weights[index % len(biases)], s)
                updated += (totals[index] + product,)  # type: ignore[assignment]
            totals = updated

        for index in tl.static_range(len(totals)):
            result = tl.where(totals[index] < 0, 0.0, totals[index]) if relu else totals[index]
            first_slot = index // len(biases) * _MATMUL_ROWS
            store_tile(layers[index % len(biases)].output, first_slot + slot, output[None, :], result)


@triton.jit
def _load_bias(layer: Linear, output: tl.tensor) -> tl.tensor:
    """What a block's totals start from."""
    total = tl.zeros((_MATMUL_ROWS, output.shape[0]), tl.float32)
    if layer.bias is not None:
        total += tl.load(layer.bias + output, output < layer.weight.rows, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def _load_weight(
    weight: Matrix,
    first_output: tl.tensor,
    outputs: tl.constexpr,
    first_input: tl.tensor,
    inner: tl.constexpr,
    s: tl.constexpr,
) -> tl.tensor:
    """A tile of the weight, transposed to [inner, outputs], with the inputs renumbered."""
    run: tl.constexpr = _THREADS_PER_ROW * s.per_load
    registers: tl.constexpr = s.per_load // s.per_register
    # Runs and outputs share an axis. Given one each, Triton's versions differ in which they spread over the threads.
    row = tl.arange(0, inner // run * outputs)[:, None]
    column = first_input + row // outputs * run + tl.arange(0, run)[None, :]
    tile = load_tile(weight, first_output + row % outputs, column)
    tile = tl.reshape(tile, (inner // run, outputs, _THREADS_PER_ROW, registers, s.per_register))
    # From [run, output, thread, register, element] to [run, register, thread, element, output].
    return tl.reshape(tl.permute(tile, (0, 3, 2, 4, 1)), (inner, outputs))


@triton.jit
def _load_source(
    source: Matrix, slot: tl.tensor, first_input: tl.tensor, inner: tl.constexpr, s: tl.constexpr
) -> tl.tensor:
    """`source[slot, first_input : first_input + inner]`, with the inputs renumbered as the weights' are."""
    run: tl.constexpr = _THREADS_PER_ROW * s.per_load
    registers: tl.constexpr = s.per_load // s.per_register
    tile = load_tile(source, slot, first_input + tl.arange(0, inner)[None, :])
    tile = tl.reshape(tile, (_MATMUL_ROWS, inner // run, _THREADS_PER_ROW, registers, s.per_register))
    # From [slot, run, thread, register, element] to [slot, run, register, thread, element].
    return tl.reshape(tl.permute(tile, (0, 1, 3, 2, 4)), (_MATMUL_ROWS, inner))
