"""The memory of past frames: a ring of projected keys and values.

Shapes: B batch, L positions in the ring, N slots, H heads, E head_dim.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from statm_kernels.runtime import compat
from statm_kernels.runtime.checks import expect_mask, expect_positive, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype

if TYPE_CHECKING:
    from statm_kernels.ops.block.tape import Tape

# Up to this many frames, shortening an unlimited ring saves less than waiting for a GPU costs.
_SHORT_RING = 32


class Ring(NamedTuple):
    """The tensors of a memory. A sample's frame f is at position f % L."""

    keys: Tensor  # [B, L, N, H, E]
    values: Tensor  # [B, L, N, H, E]
    counts: Tensor  # int64 [B], the frames written since each sample's last reset

    @property
    def length(self) -> int:
        """L."""
        return self.keys.shape[1]

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """[B, N, H, E]."""
        batch, _, slots, heads, head_dim = self.keys.shape
        return batch, slots, heads, head_dim

    def lengthened(self, length: int) -> "Ring":
        """Copies of the keys and values, with zeros at the end. The counts are shared."""
        return Ring(_lengthened(self.keys, length), _lengthened(self.values, length), self.counts)


class RingMemory:
    """The keys and values of the last `capacity` frames; `capacity=None` keeps every frame.

    A memory is a value: `append` and `reset` return a new one, and gradients flow through all of it. `stream()` gives a
    copy for inference that changes in place instead. A new memory takes its shape from the first frame.
    """

    # The count of every sample, where the host knows it: in a memory that only `append` has written. It is not saved.
    _common_count: int | None = None

    def __init__(self, capacity: int | None = 24) -> None:
        if capacity is not None:
            expect_positive(capacity=capacity)
        # Users' pickles hold the names of these attributes.
        self.capacity = capacity
        self.is_stream = False
        # None before the first frame. A ring that is not yet full may be shorter than `capacity`, which spares
        # copying its unwritten end at every step.
        self._tensors: Ring | None = None
        # Collects the fused block's weight gradients over the steps of a clip.
        self.tape: Tape | None = None
        self._written_without_grad = False
        # For an unlimited stream: an upper bound on `count` that is known without reading the device.
        self._most_frames = 0

    @classmethod
    def from_tensors(cls, keys: Tensor, values: Tensor, count: Tensor, *, unlimited: bool = False) -> "RingMemory":
        """The inverse of `tensors()`. It shares them. The capacity is L unless the memory is `unlimited`."""
        expect_shape("keys", keys, "BLNHE", [None] * 5)
        expect_shape("values", values, "BLNHE", keys.shape)
        expect_shape("count", count, "B", keys.shape[:1])
        ring = Ring(keys.contiguous(), values.contiguous(), count.long().contiguous())
        return cls._holding(ring, capacity=None if unlimited else int(ring.length))

    @classmethod
    def empty(
        cls,
        batch: int,
        slots: int,
        heads: int,
        width: int,
        capacity: int | None = 24,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "RingMemory":
        """A memory that has its shape before its first frame, so that one compiled step serves the whole clip.

        `batch`, `slots`, `heads` and `width` are B, N, H and E.
        """
        if capacity is not None:
            expect_positive(capacity=capacity)
        shape = (batch, capacity or 0, slots, heads, width)
        # Later rings carry gradients; if this one differed, the second step would compile again.
        keys = torch.zeros(shape, dtype=dtype, device=device).requires_grad_(torch.is_grad_enabled())
        values = torch.zeros(shape, dtype=dtype, device=device).requires_grad_(torch.is_grad_enabled())
        counts = torch.zeros(batch, dtype=torch.int64, device=device)
        return cls._holding(Ring(keys, values, counts), capacity)

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """`(keys, values, count)`, for code that only follows tensors, such as a reentrant checkpoint."""
        keys, values, counts = self._full_ring()
        return keys, values, counts

    @property
    def keys(self) -> Tensor:
        """[B, L, N, H, E], with frame f at f % L."""
        return self._full_ring().keys

    @property
    def values(self) -> Tensor:
        """[B, L, N, H, E], with frame f at f % L."""
        return self._full_ring().values

    @property
    def count(self) -> Tensor:
        """[B], the frames written since each sample's last reset."""
        return self.stored().counts

    def append(self, k: Tensor, v: Tensor, *, compact: bool = False) -> "RingMemory":
        """Add a frame's keys and values, each [B, N, H, E], over the oldest frame if the ring is full.

        `compact` leaves out the ring's unwritten end. It is for callers that read `stored()`, not `keys` and `values`.
        """
        expect_shape("k", k, "BNHE", [None] * 4)
        expect_shape("v", v, "BNHE", k.shape)
        self.check_grad_mode(k.requires_grad or v.requires_grad)
        held = k[:, None] if self._tensors is None else self._tensors.keys
        _check_frame("k", k, held)
        _check_frame("v", v, held)
        # A compiled step must see the same shapes at every frame.
        compiling = torch.compiler.is_compiling()
        knows_position = not compiling and (self._tensors is None or self._common_count is not None)
        if compact and knows_position and not (self.is_stream or compat.is_transformed()):
            return self._append_at_known_position(k.to(held.dtype), v.to(held.dtype))
        memory = self.with_room(k.shape, k.dtype, k.device, compact and not compiling)
        keys, values, counts = memory.stored()
        where = (torch.arange(counts.shape[0], device=counts.device), counts % keys.shape[1])
        k = k.to(keys.dtype)
        v = v.to(keys.dtype)
        # Under vmap, a batched frame cannot be written into a plain ring.
        if not compiling and not self.is_stream and compat.is_transformed():
            return self.successor(Ring(keys.index_put(where, k), values.index_put(where, v), counts + 1))
        keys.index_put_(where, k)
        values.index_put_(where, v)
        counts.add_(1)
        return memory

    def reset(self, mask: Tensor | None = None) -> "RingMemory":
        """Forget the samples where `mask`, bool [B], is True; all of them by default."""
        ring = self._tensors
        if ring is None:
            return self
        if mask is None:
            return self._reset_all(ring)
        mask = mask.to(ring.counts.device)
        expect_mask("mask", mask, "B", ring.counts)
        counts = ring.counts.masked_fill(mask, 0)
        if self.is_stream:
            ring.counts.copy_(counts)
            return self
        length = ring.length
        worth_reading = len(counts) > 0 and (counts.is_cpu or length > _SHORT_RING)
        if self.capacity is None and worth_reading and not (torch.compiler.is_compiling() or compat.is_transformed()):
            length = int(counts.max())  # every step lengthens an unlimited ring, so drop what no sample holds
        shortened = Ring(ring.keys[:, :length].contiguous(), ring.values[:, :length].contiguous(), counts)
        memory: RingMemory = self._holding(shortened, self.capacity)
        memory._written_without_grad = self._copy_loses_grad(ring)
        return memory

    def detach(self) -> "RingMemory":
        """The same frames, cut off from autograd, as for truncated backpropagation."""
        if self._tensors is None or self.is_stream:
            return self
        keys, values, counts = self._tensors
        return self._holding(Ring(keys.detach(), values.detach(), counts.detach()), self.capacity)

    def clone(self) -> "RingMemory":
        """An independent copy. This is how a stream is forked."""
        memory: RingMemory = copy.copy(self)
        if self._tensors is not None:
            keys, values, counts = self._tensors
            memory._tensors = Ring(keys.clone(), values.clone(), counts.clone())
            memory._written_without_grad = self._copy_loses_grad(self._tensors)
        return memory

    def stream(self) -> "RingMemory":
        """A copy for inference, which `append` and `reset` change in place."""
        memory: RingMemory = self.detach().clone()
        memory.is_stream = True
        if self._tensors is not None:
            memory._tensors = memory._full_ring()
            memory._most_frames = self._tensors.length if self.capacity is None else 0
        return memory

    def __getstate__(self) -> dict[str, object]:
        # A plain tuple, which `torch.load(weights_only=True)` accepts. The tape belongs to an autograd graph.
        tensors = None if self._tensors is None else tuple(self._tensors)
        state = vars(self) | {"_tensors": tensors, "tape": None}
        state.pop("_common_count", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._tensors is not None:
            self._tensors = Ring(*self._tensors)

    def __repr__(self) -> str:
        shape = None if self._tensors is None else list(self.keys.shape)
        return f"RingMemory(capacity={self.capacity}, shape={shape}, is_stream={self.is_stream})"

    # For torch's pytrees.

    def tree_flatten(self) -> tuple[list[Tensor], list[int | bool | None]]:
        """The tensors, and a context that no step changes, so that an exported step can take its own output."""
        tensors = list(self.tensors()) if self.has_shape else []
        return tensors, [self.capacity, self.is_stream]

    @staticmethod
    def tree_unflatten(leaves: Iterable[Any], context: list[Any]) -> "RingMemory":
        """The inverse of `tree_flatten`. `leaves` need not be tensors: `tree_map` may put anything in their place."""
        capacity, is_stream = context
        memory = RingMemory(capacity)
        memory.is_stream = is_stream
        if tensors := tuple(leaves):
            ring = Ring(*tensors)
            memory._tensors = ring
            if is_stream and capacity is None and isinstance(ring.keys, Tensor):
                memory._most_frames = ring.length
        return memory

    # For the layers, whose kernels write a frame themselves.

    @property
    def has_shape(self) -> bool:
        """False for a memory that is still waiting for its first frame."""
        return self._tensors is not None

    def stored(self) -> Ring:
        """The tensors as they are held. Unlike `tensors()` this never copies, so the unwritten end may be missing."""
        if self._tensors is None:
            raise RuntimeError("this memory has no frame yet, and so no shape; append one first")
        return self._tensors

    def has_layout(self, frame_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
        """Whether a kernel for frames of this shape, [B, N, H, E], may use the ring without any further check."""
        if self._tensors is None:
            return True
        keys, values, counts = self._tensors
        shape = keys.shape
        return (
            values.shape == shape
            and (shape[0], *shape[2:]) == frame_shape
            and counts.shape == shape[:1]
            and keys.dtype == values.dtype == dtype
            and counts.dtype == torch.int64
            and keys.device == values.device == counts.device == device
            and keys.is_contiguous()
            and values.is_contiguous()
            and counts.is_contiguous()
        )

    def next_length(self) -> int:
        """The length of the shortest ring that holds one more frame."""
        length = 1 if self._tensors is None else self._tensors.length + 1
        return length if self.capacity is None else min(length, self.capacity)

    def successor(self, ring: Ring, tape: "Tape | None" = None) -> "RingMemory":
        """The memory after a step that has written `ring`."""
        memory: RingMemory = self._holding(ring, self.capacity)
        memory.tape = tape
        memory._written_without_grad = not torch.is_grad_enabled()
        return memory

    def with_room(
        self, frame_shape: Sequence[int], dtype: torch.dtype, device: torch.device, compact: bool
    ) -> "RingMemory":
        """The memory into whose tensors the next frame is to be written: a copy, unless this is a stream.

        Args:
            frame_shape, dtype, device: of that frame, [B, N, H, E].
            compact: as for `append`.
        """
        ring = self._tensors
        if self.is_stream and ring is not None and self.capacity is not None:
            return self
        if ring is None:
            batch, *per_sample = frame_shape
            nothing = torch.empty(batch, 0, *per_sample, dtype=dtype, device=device)
            ring = Ring(nothing, nothing, torch.zeros(batch, dtype=torch.int64, device=device))
        if self.is_stream:
            self._grow_stream(ring)
            return self
        length = self.next_length() if compact or self.capacity is None else self.capacity
        keys = _lengthened(ring.keys, length)
        values = _lengthened(ring.values, length)
        return self.successor(Ring(keys, values, ring.counts.clone()))

    def check_grad_mode(self, frame_needs_grad: bool) -> None:
        """Raise if a step on this memory would silently lose gradients."""
        if not torch.is_grad_enabled():
            return
        if self.is_stream and frame_needs_grad:
            raise RuntimeError(
                "a stream is written in place and carries no gradients: step it under torch.no_grad(), "
                "or train with a memory on which stream() was not called"
            )
        if self._written_without_grad and not self.is_stream:
            raise RuntimeError(
                "this memory was written with gradients off, so none can reach its frames. If that is meant, call "
                "memory.detach(). With a checkpoint, pass use_reentrant=False, or hand over memory.tensors()"
            )

    @staticmethod
    def _holding(ring: Ring, capacity: int | None) -> "RingMemory":
        memory = RingMemory(capacity)
        memory._tensors = ring
        return memory

    def _append_at_known_position(self, k: Tensor, v: Tensor) -> "RingMemory":
        """All samples write the same position, which needs no indexing, and so a third of the GPU's launches."""
        count = self._common_count or 0
        if self._tensors is None:
            ring = Ring(torch.stack([k], 1), torch.stack([v], 1), k.new_ones(k.shape[0], dtype=torch.int64))
        else:
            keys, values, counts = self._tensors
            if self.capacity is None or count < self.capacity:
                ring = Ring(torch.cat([keys, k[:, None]], 1), torch.cat([values, v[:, None]], 1), counts + 1)
            else:
                oldest = count % self.capacity
                ring = Ring(keys.select_scatter(k, 1, oldest), values.select_scatter(v, 1, oldest), counts + 1)
        memory: RingMemory = self.successor(ring)
        memory._common_count = count + 1
        return memory

    def _full_ring(self) -> Ring:
        """The ring with all `capacity` positions."""
        ring = self.stored()
        if self.capacity is None or ring.length == self.capacity:
            return ring
        return ring.lengthened(self.capacity)

    def _reset_all(self, ring: Ring) -> "RingMemory":
        if self.is_stream:
            ring.counts.zero_()
            self._most_frames = 0
            return self
        # Nothing of the old clip is left, so let go of its graph and of its length.
        batch, slots, heads, head_dim = ring.frame_shape
        return self.empty(batch, slots, heads, head_dim, self.capacity, dtype=ring.keys.dtype, device=ring.keys.device)

    def _copy_loses_grad(self, ring: Ring) -> bool:
        """Whether no gradient could reach the frames through a copy of `ring` that is made now."""
        return self._written_without_grad or (ring.keys.requires_grad and not torch.is_grad_enabled())

    def _grow_stream(self, ring: Ring) -> None:
        """Make room for one more frame in a stream that is unlimited, or that has no ring yet."""
        if self.capacity is None and ring.keys.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an unlimited stream grows, so it cannot be captured; give it a capacity")
        if self._most_frames >= ring.length:
            # The bound misses resets, so read the counts before growing. Keeping half free makes both rare.
            if self._most_frames and len(ring.counts) and not torch.compiler.is_compiling():
                self._most_frames = int(ring.counts.max())
            length = self.capacity or max(1, 2 * self._most_frames)
            if length > ring.length:
                self._tensors = ring.lengthened(length)
        if self.capacity is None:
            self._most_frames += 1


compat.register_pytree(
    RingMemory,
    RingMemory.tree_flatten,
    RingMemory.tree_unflatten,
    name="statm_kernels.RingMemory",
    fields=("keys", "values", "count"),
)
torch.serialization.add_safe_globals([RingMemory])  # it holds only tensors and numbers


def memory_or_new(memory: RingMemory | None, capacity: int | None) -> RingMemory:
    """The memory that a user passed to a layer; for None, a new one of that `capacity`."""
    if memory is None:
        return RingMemory(capacity)
    if not isinstance(memory, RingMemory):
        raise TypeError(f"memory must be a RingMemory or None, got {type(memory).__name__}")
    return memory


def _check_frame(name: str, frame: Tensor, ring_keys: Tensor) -> None:
    batch, _, *per_sample = ring_keys.shape
    if frame.shape != (batch, *per_sample):
        raise ValueError(
            f"the memory holds frames of [B, N, H, E] = {[batch, *per_sample]}, but {name} is {list(frame.shape)}; "
            "start a new memory for a new clip"
        )
    if frame.device != ring_keys.device:
        raise ValueError(f"the memory is on {ring_keys.device}, but {name} is on {frame.device}")
    if frame.dtype != ring_keys.dtype and autocast_dtype(ring_keys.device.type) is None:
        raise TypeError(f"the memory holds {ring_keys.dtype}, but {name} is {frame.dtype}")


def _lengthened(x: Tensor, length: int) -> Tensor:
    """A copy of keys or values with zeros at the end, up to `length` positions."""
    batch, held, *per_sample = x.shape
    if length == held:
        return x.clone()
    return torch.cat([x, x.new_zeros(batch, length - held, *per_sample)], dim=1)
