"""Records and functions that the Triton kernels share.

In every kernel `s` is the settings: a frozen dataclass of compile-time constants, so `if s.flag` costs nothing. The
NamedTuples are free too, as Triton takes them apart when it compiles. They can have no methods, and no field named
`values` or `type`, which Triton's own tuple uses.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Softmaxes multiply their logits by this and use exp2, which is one instruction.
LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum of a softmax starts here. With -inf, a tile that is all hidden would give NaN.
LOWEST = tl.constexpr(-3.0e38)


class View(NamedTuple):
    """One head of one sample, as a [frames, slots, head_dim] array whose last stride is 1."""

    pointer: tl.tensor
    frame_stride: tl.tensor
    slot_stride: tl.tensor


class Rows(NamedTuple):
    """Some rows of a matrix whose last stride is 1. Both fields are [rows, 1]."""

    pointers: tl.tensor  # to the start of each row
    exist: tl.tensor


class Dropout(NamedTuple):
    """The arguments of the hash in `dropout.py`."""

    seed: tl.tensor  # points to two words
    threshold: tl.tensor  # a weight survives if its hash reaches this
    rescale: tl.tensor  # 1 / (1 - p)


def leading_strides(x: Tensor, axes: int) -> tuple[int, ...]:
    """The first strides of `x`, for a launch. An axis of size 1 gets 0, as its stride could spoil alignment."""
    return tuple(x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(axes))


@triton.jit
def strided_view(pointer: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor) -> View:
    """One head of one sample of a [B, frames, N, H, E] tensor, given its first four strides."""
    sample_stride, frame_stride, slot_stride, head_stride = strides
    return View(pointer + sample * sample_stride + head * head_stride, frame_stride, slot_stride)


@triton.jit
def dense_view(pointer: tl.tensor, sample: tl.tensor, head: tl.tensor, frames: tl.tensor, s: tl.constexpr) -> View:
    """One head of one sample of a contiguous [B, frames, N, H, E] tensor."""
    frame_stride = tl.full((), s.slots * s.heads * s.head_dim, tl.int64)
    return View(pointer + sample * frames * frame_stride + head * s.head_dim, frame_stride, s.heads * s.head_dim)


@triton.jit
def load(view: View, frame: tl.tensor, slot: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`view[frame, slot, column]`, or zero where `mask` is false. The indices broadcast against each other."""
    return tl.load(view.pointer + (frame * view.frame_stride + slot * view.slot_stride + column), mask, other=0.0)


@triton.jit
def store(view: View, frame: tl.tensor, slot: tl.tensor, column: tl.tensor, mask: tl.tensor, value: tl.tensor) -> None:
    """`view[frame, slot, column] = value`, where `mask` is true."""
    tl.store(view.pointer + (frame * view.frame_stride + slot * view.slot_stride + column), value, mask)


@triton.jit
def load_rows(rows: Rows, column: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Some columns of rows that have `size` entries, padded with zeros."""
    return tl.load(rows.pointers + column, rows.exist & (column < size), other=0.0)


@triton.jit
def load_vector(pointer: tl.tensor, column: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Some entries of a vector that has `size`, in float32 and padded with zeros."""
    return tl.load(pointer + column, column < size, other=0.0).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`a @ b` in float32, from operands cast to `s.operand`."""
    a = a.to(s.operand)
    b = b.to(s.operand)
    if _INTERPRETED:  # the interpreter's own matmul is wrong in bfloat16, and rounds equal rows differently
        result = tl.sum(tl.expand_dims(a.to(tl.float32), -1) * tl.expand_dims(b.to(tl.float32), -3), -2)
    else:
        result = tl.dot(a, b, input_precision=s.precision)
    return result


@triton.jit
def _start_mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    return x ^ x >> 16


@triton.jit
def _finish_mix(x: tl.tensor) -> tl.tensor:
    x *= 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    return _finish_mix(_start_mix(x))


@triton.jit
def dropout_factor(dropout: Dropout, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """What dropout multiplies the attention weight at `row` and `column` by: 0 or 1 / (1 - p)."""
    row_key = _mix(_mix(row ^ tl.load(dropout.seed)) + tl.load(dropout.seed + 1).to(tl.uint32))
    # `_start_mix` distributes over xor, so it runs for each row and column, and not for each weight.
    bits = _finish_mix(_start_mix(row_key) ^ _start_mix(_mix(column)))
    threshold = tl.cast(dropout.threshold, tl.uint32) << 8
    rescale = tl.where(dropout.threshold < 1 << 24, dropout.rescale, 0.0)  # the highest threshold overflows
    return tl.where(bits >= threshold, rescale, 0.0)


@triton.jit
def standardise(x: tl.tensor, column: tl.tensor, size: tl.constexpr, eps: tl.tensor) -> tl.tuple:
    """Layer norm without weight and bias, on rows of `size` entries padded with zeros.

    Returns `x_hat` and `rstd`, one over the standard deviation.
    """
    centred = tl.where(column < size, x - tl.sum(x, 1, keep_dims=True) * (1 / size), 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) * (1 / size) + eps)
    return centred * rstd, rstd


@triton.jit
def standardise_backward(grad_x_hat: tl.tensor, x_hat: tl.tensor, rstd: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """The gradient of the input of `standardise`."""
    along_x_hat = tl.sum(grad_x_hat * x_hat, 1, keep_dims=True)
    return (grad_x_hat - (tl.sum(grad_x_hat, 1, keep_dims=True) + x_hat * along_x_hat) * (1 / size)) * rstd
