"""How the forward and backward kernels find and read keys and values. `triton_forward` has the overview."""

from typing import NamedTuple

import triton
import triton.language as tl

from statm_kernels.runtime.triton_common import LOG2_E, Dropout, View, dot, dropout_factor, load


class Program(NamedTuple):
    """What one program's two branches have in common. A field may be None if the settings never read it."""

    sample: tl.tensor
    head: tl.tensor
    slot_mask: tl.tensor  # points to this sample's [N] flags
    scale: tl.tensor  # of the logits
    dropout: Dropout | None
    window: tl.tensor  # with `s.windowed`, row i sees only rows i - window + 1 to i


class RingCursor(NamedTuple):
    """The state of one sample's ring of frames, in which frame f is at position f % length."""

    filled: tl.tensor  # the positions below this hold a frame
    newest: tl.tensor  # the position of age 0; only age tables need it
    length: tl.tensor


class Source(NamedTuple):
    """Where keys, or values, are read."""

    entries: View
    ages: View | None  # a table whose row for an entry's age is added to the entry


class Branch(NamedTuple):
    """The operands of one attention, in time or in space."""

    query: View
    key: Source
    value: Source
    ring: RingCursor


class StreamTile(NamedTuple):
    """The indices of a [rows * splits, head_dim] tile, which holds one 16-byte vector for each thread."""

    split: tl.tensor  # [rows * splits, 1]: a row reads frames split, split + splits, and so on
    slot: tl.tensor  # [rows * splits, 1]
    column: tl.tensor  # [1, head_dim]


class SharedKeys(NamedTuple):
    """A block of the keys that all queries share. Each field is [keys]."""

    frame: tl.tensor
    slot: tl.tensor
    visible: tl.tensor


@triton.jit
def locate(parts: tl.constexpr, s: tl.constexpr) -> tl.tuple:
    """This program's sample, its head, and which of that head's `parts` programs it is.

    Heads vary fastest, so programs that run together read adjacent memory.
    """
    index = tl.program_id(0)
    sample = (index // (s.heads * parts)).to(tl.int64)
    head = index % s.heads
    part = index // s.heads % parts
    return sample, head, part


@triton.jit
def read_ring(counts: tl.tensor, sample: tl.tensor, length: tl.tensor, s: tl.constexpr) -> RingCursor:
    """A sample's ring, from the count of frames ever written to it. Without counts it is full, oldest first."""
    count = tl.maximum(tl.load(counts + sample), 0).to(tl.int64) if s.has_counts else length
    newest = (count + length - 1) % tl.maximum(length, 1) if s.has_age_keys or s.has_age_values else length
    return RingCursor(filled=tl.minimum(count, length).to(tl.int32), newest=newest.to(tl.int32), length=length)


@triton.jit
def load_entries(
    source: Source, ring: RingCursor, frame: tl.tensor, slot: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Keys or values at ring position `frame`, with their rows of the age table added."""
    entries = load(source.entries, frame, slot, column, mask)
    if source.ages is not None:
        age = tl.where(frame <= ring.newest, ring.newest - frame, ring.newest - frame + ring.length)
        entries = entries.to(tl.float32) + load(source.ages, age, slot, column, mask).to(tl.float32)
    return entries


@triton.jit
def query_index(program: Program, slot: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """The offset of a query in a contiguous [B, N, H] tensor."""
    return (program.sample * s.slots + slot) * s.heads + program.head


@triton.jit
def logsumexp_pointer(saved: tl.tensor, batch: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """`saved` holds the temporal output, [B, N, H, E], and then its base-2 log-sum-exps, [B, N, H]. Point to those."""
    # Not `batch.to`: Triton's own launcher turns a 1 into a Python integer.
    return saved + tl.cast(batch, tl.int64) * (s.slots * s.heads * s.head_dim)


@triton.jit
def weight_dropout(
    program: Program, slot: tl.tensor, key: tl.tensor, in_time: tl.constexpr, s: tl.constexpr
) -> tl.tensor:
    """What dropout multiplies the weight of `key` by. Time has the hash's even columns, and space the odd ones."""
    return dropout_factor(program.dropout, query_index(program, slot, s), 2 * key + (0 if in_time else 1))


# Shared keys: all queries see the same keys, so logits are matmuls.


@triton.jit
def shared_keys(program: Program, ring: RingCursor, key: tl.tensor, s: tl.constexpr) -> SharedKeys:
    """Find the keys with the numbers `key`, which count every slot of every frame, frame by frame."""
    frame = key // s.slots
    slot = key % s.slots
    visible = frame < ring.filled
    if s.has_slot_mask:
        visible &= tl.load(program.slot_mask + slot) != 0
    return SharedKeys(frame, slot, visible)


@triton.jit
def dot_entries(
    rows: View, slot: tl.tensor, source: Source, ring: RingCursor, keys: SharedKeys, s: tl.constexpr
) -> tl.tensor:
    """`rows[slot] @ source[keys].T`, as [slots, keys], summed over one chunk of head_dim at a time."""
    dots = tl.zeros((slot.shape[0], keys.frame.shape[0]), tl.float32)
    for start in range(0, s.head_dim, s.chunk):
        column = start + tl.arange(0, s.chunk)[None, :]
        inside = column < s.head_dim
        left = load(rows, 0, slot[:, None], column, (slot[:, None] < s.slots) & inside)
        right = load_entries(
            source, ring, keys.frame[:, None], keys.slot[:, None], column, keys.visible[:, None] & inside
        )
        dots += dot(left, tl.trans(right), s)
    return dots


@triton.jit
def shared_logits(program: Program, branch: Branch, slot: tl.tensor, keys: SharedKeys, s: tl.constexpr) -> tl.tensor:
    """[slots, keys] logits in base 2, with -inf for hidden keys."""
    logits = dot_entries(branch.query, slot, branch.key, branch.ring, keys, s) * (program.scale * LOG2_E)
    visible = keys.visible[None, :]
    if s.windowed:
        distance = slot[:, None] - keys.slot[None, :]
        visible = visible & (distance >= 0) & (distance < program.window)
    return tl.where(visible, logits, float("-inf"))


# Streamed keys: each query reads its own, one from each frame, so logits are elementwise products and row sums.


@triton.jit
def stream_tile(first_slot: tl.tensor, s: tl.constexpr) -> StreamTile:
    """The tile of `s.rows` slots from `first_slot` on, each repeated `s.splits` times."""
    row = tl.arange(0, s.rows * s.splits)[:, None]
    return StreamTile(
        split=row % s.splits,
        slot=first_slot + row // s.splits,
        column=tl.arange(0, s.padded_head_dim)[None, :],
    )


@triton.jit
def by_split(x: tl.tensor, s: tl.constexpr) -> tl.tensor:
    """Reshape [rows * splits, columns] to [rows, splits, columns]."""
    return tl.reshape(x, (s.rows, s.splits, x.shape[1]))


@triton.jit
def frames_below(
    end: tl.tensor, first_frame: tl.tensor, depth: tl.constexpr, flags: tl.tensor, s: tl.constexpr
) -> tl.tuple:
    """A mask for each of a split's next `depth` frames: whether it is below `end`, and set in `flags` if not None."""
    masks = ()
    for step in tl.static_range(depth):
        frame = first_frame + step * s.splits
        mask = frame < end
        if flags is not None:
            mask &= tl.load(flags + frame, mask, other=0) != 0
        masks += (mask,)
    return masks


@triton.jit
def load_frames(
    source: Source, ring: RingCursor, first_frame: tl.tensor, tile: StreamTile, visible: tl.tuple, s: tl.constexpr
) -> tl.tuple:
    """Load a split's next frames, one for each mask in `visible`, so that all the loads are in flight at once.

    They come as a tuple of tiles because each Triton version lays a single taller tile out differently.
    """
    view = source.entries
    frames = ()
    for step in tl.static_range(len(visible)):
        mask = visible[step] & (tile.slot < s.slots) & (tile.column < s.head_dim)
        if source.ages is not None:
            frames += (load_entries(source, ring, first_frame + step * s.splits, tile.slot, tile.column, mask),)
        else:
            # Moving the pointer, a scalar, lets all steps share one tile of offsets.
            moved = View(view.pointer + step * s.splits * view.frame_stride, view.frame_stride, view.slot_stride)
            frames += (load(moved, first_frame, tile.slot, tile.column, mask),)
    return frames
