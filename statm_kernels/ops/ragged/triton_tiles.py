"""How the Triton kernels of ragged attention divide their work, and read and write rows.

A program takes a tile of consecutive rows of one head, whatever groups they belong to. Those groups' rows on the other
side are consecutive too, so the program walks over them in steps, under a block-diagonal mask. Tiny groups thus fill a
tile together, a large one is spread over programs, and the grid needs no offset on the host.

Where groups are large on average, `s.by_group` starts a new tile with each group. A program then sees one group, so it
needs neither that mask nor the guards that keep one group's NaN from another.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import Dropout, Rows, dot, dropout_factor, load_rows

# Rows go on the axis that Triton spreads threads along after the last one. Either order gives the same numbers.
_ROW_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 1)


class Groups(NamedTuple):
    """How the queries, or the keys, are divided."""

    offsets: tl.tensor  # a pointer
    rows: tl.tensor  # in all


class Tile(NamedTuple):
    """A program's own rows: queries, or keys."""

    head: tl.tensor
    row: tl.tensor  # [tile, 1]
    exists: tl.tensor  # [tile, 1]
    first_column: tl.tensor  # of those that the program writes


class Partners(NamedTuple):
    """The rows on the other side that a tile's rows see: keys for queries, and queries for keys."""

    group: tl.tensor  # [tile, 1], or with `s.by_group` a scalar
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
def clamp_offset(offset: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`offset` as an int32 from 0 to `rows`. Nobody has checked the offsets."""
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@triton.jit
def tile_count(rows: tl.tensor, groups: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The tiles of a side that has so many `rows`, as in `Settings.programs`."""
    return tl.cdiv(rows, s.tile) + (groups if s.by_group else 0)


@triton.jit
def _first_tile(offset: tl.tensor, group: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """With `s.by_group`, the number of a group's first tile. A spare tile for each group saves a prefix sum."""
    return offset // s.tile + group


@triton.jit
def _find_group(place: tl.tensor, own: Groups, groups: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The last group that starts at or before each `place`, which is a row, or with `s.by_group` a tile's number.

    A round waits for memory, so it reads many offsets at once.
    """
    probe = tl.arange(0, s.probes)[None, :]
    group = tl.zeros_like(place)
    candidates = groups
    while candidates > 1:
        candidates = tl.cdiv(candidates, s.probes)
        probed = group + probe * candidates
        is_later = (probe > 0) & (probed < groups)
        start = tl.load(own.offsets + probed, is_later, other=0)
        if s.by_group:
            start = _first_tile(clamp_offset(start, own.rows), probed, s)
        group += candidates * tl.sum((is_later & (start <= place)).to(tl.int32), 1, keep_dims=True)
    return group


@triton.jit
def _bounds(side: Groups, group: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """A group's first row, and the row after its last. One that does not exist ends before it starts."""
    first = clamp_offset(tl.load(side.offsets + group, exists, other=side.rows), side.rows)
    return first, clamp_offset(tl.load(side.offsets + group + 1, exists, other=0), side.rows)


@triton.jit
def locate(program: tl.tensor, own: Groups, other: Groups, groups: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """A program's `Tile` of the `own` side, and its `Partners` on the `other`."""
    number = program // (s.spans * s.heads)
    if s.by_group:
        group = tl.max(_find_group(number + tl.zeros((1, 1), tl.int32), own, groups, s))
        own_first, own_end = _bounds(own, group, groups > 0)
        first_row = own_first + tl.maximum(number - _first_tile(own_first, group, s), 0) * s.tile
        row = first_row + tl.arange(0, s.tile)[:, None]
        exists = row < own_end
        first, end = _bounds(other, group, first_row < own_end)
        partners = Partners(group, first, end, tile_first=first, tile_end=end)
    else:
        row = number * s.tile + tl.arange(0, s.tile)[:, None]
        exists = row < own.rows
        group = _find_group(row, own, groups, s)
        first, end = _bounds(other, group, exists & (groups > 0))
        partners = Partners(group, first, end, tile_first=tl.min(first), tile_end=tl.max(end))
    return Tile(program // s.spans % s.heads, row, exists, program % s.spans * s.span), partners


@triton.jit
def is_spare(partners: Partners, s: tl.constexpr) -> tl.tensor:
    """Whether the tile has no rows; see `_first_tile`."""
    return s.by_group and partners.tile_end < partners.tile_first


@triton.jit
def step_after(walked: tl.tensor, partners: Partners, s: tl.constexpr) -> Step:
    """The step that follows so many rows.

    Walks count from 0: in a loop that starts at `tile_first`, Triton loads one element at a time.
    """
    down = partners.tile_first + walked + tl.arange(0, s.step)[:, None]
    across = partners.tile_first + walked + tl.arange(0, s.step)[None, :]
    visible = across < partners.end
    if not s.by_group:
        visible &= partners.first <= across
    return Step(down, down < partners.tile_end, across, visible)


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
    if count <= s.band:
        x = load_rows(rows, first_column + tl.arange(0, count)[None, :], s.head_dim)
    else:
        pointers, exist = _in_bands(rows, first_column, count, row_axis, s)
        x = tl.load(pointers, exist, other=0.0).permute(row_axis, 1 - row_axis, 2).reshape(rows.exist.shape[0], count)
    return x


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
def finite(x: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Zero what is not finite. A weight of zero would not keep one group's NaN from the others in the tile."""
    return x if s.by_group else tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, tl.zeros_like(x))


@triton.jit
def hold(rows: Rows, s: tl.constexpr) -> tl.tensor | Rows:
    """A program's own rows, for `dot_rows`. With `s.holds_rows` they are read here, once for all steps."""
    return _load_columns(rows, 0, s.inner, _ROW_AXIS, s) if s.holds_rows else rows


@triton.jit
def dot_rows(own: "tl.tensor | Rows", other: Rows, s: tl.constexpr) -> tl.tensor:
    """`own @ other.T`, [tile, step]. `own` comes from `hold`."""
    if s.holds_rows:
        dots = dot(own, tl.trans(_load_columns(other, 0, s.inner, _ROW_AXIS, s)), s)
    elif s.splits_bands:
        dots = _dot_by_bands(own, other, s)
    else:
        dots = _dot_by_columns(own, other, s)
    return dots


@triton.jit
def _dot_by_bands(own: Rows, other: Rows, s: tl.constexpr) -> tl.tensor:
    """Each warp multiplies bands of its own. A small result has too few rows for the warps to share out."""
    dots = tl.zeros((s.inner // s.band, s.tile, s.step), tl.float32)
    for start in tl.range(0, s.head_dim, s.inner, num_stages=s.stages):
        own_cells, own_exist = _in_bands(own, start, s.inner, 1, s)
        other_cells, other_exist = _in_bands(other, start, s.inner, 1, s)
        own_bands = tl.load(own_cells, own_exist, other=0.0)
        other_bands = tl.load(other_cells, other_exist, other=0.0)
        dots += dot(own_bands, other_bands.permute(0, 2, 1), s)
    return tl.sum(dots, 0)


@triton.jit
def _dot_by_columns(own: Rows, other: Rows, s: tl.constexpr) -> tl.tensor:
    """Some columns at a time, as whole rows do not fit in registers."""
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
