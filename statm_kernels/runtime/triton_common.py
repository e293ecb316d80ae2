"""Device functions that kernels share.

A view is `(pointer, frame stride, slot stride)`, one head of one sample. Indices broadcast against each other, so the
same `load` serves tiles of any rank.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum of a softmax starts here. With -inf, a tile that is all hidden would give NaN.
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def strided_view(pointer: tl.tensor, strides: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tl.tuple:
    """`strides` are those of sample, frame, slot and head."""
    return pointer + sample * strides[0] + head * strides[3], strides[1], strides[2]


@triton.jit
def dense_view(pointer: tl.tensor, sample: tl.tensor, head: tl.tensor, frames: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """Into a contiguous [B, frames, N, H, E]."""
    frame_stride = tl.full((), s.slots * s.heads * s.width, tl.int64)
    return pointer + sample * frames * frame_stride + head * s.width, frame_stride, s.heads * s.width


@triton.jit
def load(view: tl.tuple, frame: tl.tensor, slot: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(view[0] + (frame * view[1] + slot * view[2] + column), mask, other=0.0)


@triton.jit
def store(
    view: tl.tuple, frame: tl.tensor, slot: tl.tensor, column: tl.tensor, mask: tl.tensor, value: tl.tensor
) -> None:
    tl.store(view[0] + (frame * view[1] + slot * view[2] + column), value, mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, s: tl.constexpr) -> tl.tensor:
    a, b = a.to(s.operand), b.to(s.operand)
    if _INTERPRETED:  # the interpreter's own product is wrong in bfloat16, and rounds equal rows differently
        product = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        product = tl.dot(a, b, input_precision=s.precision)
    return product


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@triton.jit
def dropout_factor(dropout: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """0 or the gain, as `dropout.py` defines it. `dropout` is `(seed pointer, threshold, gain)`."""
    seed, threshold, gain = dropout
    row_key = _mix(_mix(row ^ tl.load(seed)) + tl.load(seed + 1).to(tl.uint32))
    return tl.where((_mix(row_key ^ _mix(column)) >> 8).to(tl.int32) >= threshold, gain, 0.0)


@triton.jit
def load_vector(pointer: tl.tensor, column: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + column, column < size, other=0.0).to(tl.float32)


@triton.jit
def standardise(x: tl.tensor, column: tl.tensor, size: tl.constexpr, eps: tl.tensor) -> tl.tuple:
    """Layer norm without gain and shift, on rows padded with zeros. Also returns one over the deviation."""
    centred = tl.where(column < size, x - tl.sum(x, 1, keep_dims=True) * (1 / size), 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) * (1 / size) + eps)
    return centred * inverse, inverse


@triton.jit
def standardise_backward(d_unit: tl.tensor, unit: tl.tensor, inverse: tl.tensor, size: tl.constexpr) -> tl.tensor:
    along = tl.sum(d_unit * unit, 1, keep_dims=True)
    return (d_unit - (tl.sum(d_unit, 1, keep_dims=True) + unit * along) * (1 / size)) * inverse
