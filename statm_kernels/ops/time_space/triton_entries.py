"""How the forward and backward kernels find and read keys and values.

A source is `(view, view of its age table)`. A ring is `(positions filled, newest position, length)`. A context is
`(sample, head, pointer to the sample's slot mask, scale, dropout, window)`.
"""

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, dot, dropout_factor, load


@triton.jit
def locate(parts: tl.constexpr, s: tl.constexpr) -> tl.tuple:
    """The program's sample, head and part. Heads vary fastest, so programs that run together read adjacent memory."""
    program = tl.program_id(0)
    return (program // (s.heads * parts)).to(tl.int64), program % s.heads, program // s.heads % parts


@triton.jit
def read_ring(counts: tl.tensor, sample: tl.tensor, length: tl.tensor, s: tl.constexpr) -> tl.tuple:
    count = tl.maximum(tl.load(counts + sample), 0).to(tl.int64) if s.counted else length
    newest = (count + length - 1) % tl.maximum(length, 1) if s.aged_keys or s.aged_values else length
    return tl.minimum(count, length).to(tl.int32), newest.to(tl.int32), length


@triton.jit
def load_entries(
    source: tl.tuple,
    ring: tl.tuple,
    frame: tl.tensor,
    slot: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    aged: tl.constexpr,
) -> tl.tensor:
    entries = load(source[0], frame, slot, column, mask)
    if aged:
        age = tl.where(frame <= ring[1], ring[1] - frame, ring[1] - frame + ring[2])
        entries = entries.to(tl.float32) + load(source[1], age, slot, column, mask).to(tl.float32)
    return entries


@triton.jit
def row_number(context: tl.tuple, slot: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Of a query, in a contiguous [B, N, H]."""
    return (context[0] * s.slots + slot) * s.heads + context[1]


@triton.jit
def kept_share(context: tl.tuple, slot: tl.tensor, key: tl.tensor, in_time: tl.constexpr, s: tl.constexpr) -> tl.tensor:
    """What dropout multiplies the weight of `key` by."""
    return dropout_factor(context[4], row_number(context, slot, s), 2 * key + (0 if in_time else 1))


@triton.jit
def shared_keys(context: tl.tuple, ring: tl.tuple, key: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """Frame, slot and visibility of keys that all queries share, numbered frame by frame."""
    frame, slot = key // s.slots, key % s.slots
    visible = frame < ring[0]
    if s.masked:
        visible &= tl.load(context[2] + slot) != 0
    return frame, slot, visible


@triton.jit
def row_products(
    rows: tl.tuple,
    slot: tl.tensor,
    source: tl.tuple,
    ring: tl.tuple,
    keys: tl.tuple,
    aged: tl.constexpr,
    s: tl.constexpr,
) -> tl.tensor:
    """[slots, keys]: the product of each row of the view `rows` with each entry, a chunk of columns at a time."""
    frame, key_slot, visible = keys
    products = tl.zeros((slot.shape[0], frame.shape[0]), tl.float32)
    for start in range(0, s.width, s.chunk):
        column = start + tl.arange(0, s.chunk)[None, :]
        inside = column < s.width
        left = load(rows, 0, slot[:, None], column, (slot[:, None] < s.slots) & inside)
        right = load_entries(source, ring, frame[:, None], key_slot[:, None], column, visible[:, None] & inside, aged)
        products += dot(left, tl.trans(right), s)
    return products


@triton.jit
def shared_logits(
    context: tl.tuple,
    query: tl.tuple,
    slot: tl.tensor,
    source: tl.tuple,
    ring: tl.tuple,
    keys: tl.tuple,
    aged: tl.constexpr,
    s: tl.constexpr,
) -> tl.tensor:
    """In base 2, with -inf for hidden keys."""
    logits = row_products(query, slot, source, ring, keys, aged, s) * (context[3] * LOG2_E)
    visible = keys[2][None, :]
    if s.windowed:
        distance = slot[:, None] - keys[1][None, :]
        visible = visible & (distance >= 0) & (distance < context[5])
    return tl.where(visible, logits, float("-inf"))


@triton.jit
def stream_indices(first_slot: tl.tensor, s: tl.constexpr) -> tl.tuple:
    """Split, slot and column, for tiles of [rows * splits, columns].

    Such a tile is one vector for each thread. A slot's frames are dealt out to its splits, which meet only at the end.
    """
    row = tl.arange(0, s.rows * s.splits)[:, None]
    return row % s.splits, first_slot + row // s.splits, tl.arange(0, s.columns)[None, :]


@triton.jit
def load_frames(
    source: tl.tuple,
    ring: tl.tuple,
    first_frame: tl.tensor,
    slot: tl.tensor,
    column: tl.tensor,
    visible: tl.tuple,
    aged: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """A tile for each entry of `visible`, all in flight at once.

    They are a tuple because each Triton version lays a single taller tile out differently.
    """
    view, tiles = source[0], ()
    for step in tl.static_range(len(visible)):
        mask = visible[step] & (slot < s.slots) & (column < s.width)
        if aged:
            tiles += (load_entries(source, ring, first_frame + step * s.splits, slot, column, mask, True),)
        else:  # moving the view, a scalar, leaves the offsets common to all steps
            tiles += (load((view[0] + step * s.splits * view[1], view[1], view[2]), first_frame, slot, column, mask),)
    return tiles


@triton.jit
def visible_frames(
    context: tl.tuple,
    ring: tl.tuple,
    first_frame: tl.tensor,
    depth: tl.constexpr,
    masked: tl.constexpr,
    s: tl.constexpr,
) -> tl.tuple:
    """With `masked`, the frames are the slots of the spatial branch."""
    found = ()
    for step in tl.static_range(depth):
        frame = first_frame + step * s.splits
        visible = frame < ring[0]
        if masked:
            visible &= tl.load(context[2] + frame, visible, other=0) != 0
        found += (visible,)
    return found


@triton.jit
def by_split(tile: tl.tensor, s: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, (s.rows, s.splits, tile.shape[1]))
