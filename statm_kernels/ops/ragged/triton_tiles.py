"""How the Triton kernels of ragged attention divide their work, and read and write rows.

A program takes a tile of consecutive rows of one head, whatever groups they belong to. Those groups' rows on the other
side are consecutive too, so the program walks over them in steps, under a block-diagonal mask. Tiny groups thus fill a
tile together, a large one is spread over programs, and the grid needs no offset on the host.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import Dropout, Rows, dot, dropout_factor

# Rows go on the axis that Triton spreads threads along after the last one. Either order gives the same numbers.
_ROW_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)


class Tile(NamedTuple):
    """A program's own rows: queries, or keys."""

    head: tl.tensor
    row: tl.tensor  # [tile, 1]
    exists: tl.tensor  # [tile, 1]
    first_column: tl.tensor  # of those that the program writes


class Partners(NamedTuple):
    """The rows on the other side that a tile's rows see: keys for queries, and queries for keys."""

    group: tl.tensor  # [tile, 1]
    first: tl.tensor  # [tile, 1]: where each row's group starts there
    end: tl.tensor
    tile_first: tl.tensor  # the same over the whole tile
    tile_end: tl.tensor


class Step(NamedTuple):
    """Some consecutive rows of `Partners`."""

    down: tl.tensor  # [step, 1]
    exists: tl.tensor  # [step, 1]
    across: tl.tensor  # [1, step]: the same rows
    visible: tl.tensor  # [tile, step]: whether the two rows are in one group


@triton.jit
def locate(program: tl.tensor, rows: tl.tensor, s: tl.constexpr) -> Tile:
    """The tile of a program, on a side that has so many `rows`."""
    row = program // (s.spans * s.heads) * s.tile + tl.arange(0, s.tile)[:, None]
    return Tile(program // s.spans % s.heads, row, row < rows, program % s.spans * s.span)


@triton.jit
def _find_group(row: tl.tensor, offsets: tl.tensor, groups: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The last group that starts at or before each row. A round waits for memory, so it reads many offsets at once."""
    probe = tl.arange(0, s.probes)[None, :]
    group = tl.zeros_like(row)
    candidates = groups
    while candidates > 1:
        candidates = tl.cdiv(candidates, s.probes)
        probed = group + probe * candidates
        is_later = (probe > 0) & (probed < groups)
        has_started = is_later & (tl.load(offsets + probed, is_later, other=0) <= row)
        group += candidates * tl.sum(has_started.to(tl.int32), 1, keep_dims=True)
    return group


@triton.jit
def clamp_offset(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`offset` as an int32 from 0 to `rows`. Nobody has checked the offsets."""
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@triton.jit
def find_partners(
    tile: Tile,
    own_offsets: tl.tensor,
    other_offsets: tl.tensor,
    groups: tl.tensor,
    other_rows: tl.tensor,
    s: tl.constexpr,
) -> Partners:
    """What the tile sees of the other side, which has `other_rows` in all."""
    group = _find_group(tile.row, own_offsets, groups, s)
    exists = tile.exists & (groups > 0)
    first = clamp_offset(tl.load(other_offsets + group, exists, other=other_rows), other_rows)
    end = clamp_offset(tl.load(other_offsets + group + 1, exists, other=0), other_rows)
    return Partners(group, first, end, tile_first=tl.min(first), tile_end=tl.max(end))


@triton.jit
def step_after(walked: tl.tensor, partners: Partners, s: tl.constexpr) -> Step:
    """The step that follows so many rows.

    Walks count from 0: in a loop that starts at `tile_first`, Triton loads one element at a time.
    """
    down = partners.tile_first + walked + tl.arange(0, s.step)[:, None]
    across = partners.tile_first + walked + tl.arange(0, s.step)[None, :]
    return Step(down, down < partners.tile_end, across, (partners.first <= across) & (across < partners.end))


@triton.jit
def strided_rows(pointer: tl.tensor, strides: tl.tuple, head: tl.tensor, row: tl.tensor, exists: tl.tensor) -> Rows:
    """One head of some rows of a [rows, H, E] tensor, given its first two strides."""
    row_stride, head_stride = strides
    return Rows(pointer + head * head_stride + row * row_stride, exists)


@triton.jit
def dense_rows(pointer: tl.tensor, head: tl.tensor, row: tl.tensor, exists: tl.tensor, s: tl.constexpr) -> Rows:
    """One head of some rows of a contiguous [rows, H, E] tensor."""
    return Rows(pointer + row_number(head, row, s) * s.head_dim, exists)


@triton.jit
def row_number(head: tl.tensor, row: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The offset into a contiguous [rows, H] tensor."""
    return row.to(tl.int64) * s.heads + head


@triton.jit
def _in_bands(
    rows: Rows, first_column: tl.tensor, count: tl.constexpr, row_axis: tl.constexpr, s: tl.constexpr
) -> tl.tuple:
    """Pointers to `count` columns of `rows`, and which exist: [rows, bands, band], or [bands, rows, band].

    Triton spreads threads along the last axis first. With whole rows there, each thread would need every row's address.
    """
    band: tl.constexpr = count if count < s.band else s.band
    band_start = tl.expand_dims(tl.arange(0, count // band)[:, None] * band, row_axis)
    column = first_column + tl.arange(0, band)[None, None, :]
    pointers = tl.expand_dims(rows.pointers, 1 - row_axis) + column + band_start
    return pointers, tl.expand_dims(rows.exist, 1 - row_axis) & (band_start + column < s.head_dim)


@triton.jit
def _load_columns(
    rows: Rows, first_column: tl.tensor, count: tl.constexpr, row_axis: tl.constexpr, s: tl.constexpr
) -> tl.tensor:
    """[rows, count], padded with zeros."""
    pointers, exist = _in_bands(rows, first_column, count, row_axis, s)
    return tl.load(pointers, exist, other=0.0).permute(row_axis, 1 - row_axis, 2).reshape(rows.exist.shape[0], count)


@triton.jit
def load_chunk(rows: Rows, first_column: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """[rows, chunk], padded with zeros."""
    return _load_columns(rows, first_column, s.chunk, _ROW_AXIS, s)


@triton.jit
def store_chunk(rows: Rows, first_column: tl.tensor, x: tl.tensor, s: tl.constexpr) -> None:
    """Write `x`, [tile, chunk]."""
    pointers, exist = _in_bands(rows, first_column, s.chunk, _ROW_AXIS, s)
    tl.store(pointers, x.reshape(s.tile, s.chunk // s.band, s.band).permute(_ROW_AXIS, 1 - _ROW_AXIS, 2), exist)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """Zero what is not finite. A weight of zero would not keep one group's NaN from the others in the tile."""
    return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, tl.zeros_like(x))


@triton.jit
def dot_rows(own: Rows, other: Rows, s: tl.constexpr) -> tl.tensor:
    """`own @ other.T`, [tile, step], some columns at a time. Whole rows may not fit in registers."""
    # A stage's buffer is free of bank conflicts only with the bands first.
    row_axis: tl.constexpr = 1 if s.stages > 1 else _ROW_AXIS
    dots = tl.zeros((s.tile, s.step), tl.float32)
    for start in tl.range(0, s.head_dim, s.inner, num_stages=s.stages):
        own_columns = _load_columns(own, start, s.inner, row_axis, s)
        other_columns = _load_columns(other, start, s.inner, row_axis, s)
        dots += dot(own_columns, tl.trans(other_columns), s)
    return dots


@triton.jit
def weight_dropout(dropout: Dropout, head: tl.tensor, query: tl.tensor, key: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """What dropout multiplies attention weights by. `query` and `key` broadcast against each other."""
    return dropout_factor(dropout, query * s.heads + head, 2 * key) if s.has_dropout else 1.0
