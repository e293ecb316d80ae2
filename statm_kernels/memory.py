"""The memory of past frames: a ring of projected keys and values."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from statm_kernels.runtime.checks import expect_mask, expect_positive, expect_shape
from statm_kernels.runtime.layout_cache import autocast_dtype, is_transformed


class RingMemory:
    """The keys and values of the last `capacity` frames; `capacity=None` keeps every frame.

    A memory is a value: `append` and `reset` return a new one, and gradients flow through all of it. `stream()` gives a
    copy for inference that changes in place instead. A new memory takes its shape from the first frame.
    """

    def __init__(self, capacity: int | None = 24) -> None:
        if capacity is not None:
            expect_positive(capacity=capacity)
        self.capacity = capacity
        self.is_stream = False
        # The layers store a ring that is not yet full without its unwritten end, which spares copying that.
        self._tensors: tuple[Tensor, Tensor, Tensor] | None = None
        # Where the fused block's steps note their weight gradients.
        self.tape: Any = None
        self._written_without_grad = False
        # For an unlimited stream: a bound on `count` that is known without reading the device.
        self._most_frames = 0

    @classmethod
    def from_tensors(cls, keys: Tensor, values: Tensor, count: Tensor, *, unlimited: bool = False) -> "RingMemory":
        """The inverse of `tensors()`. It shares them. The capacity is L unless the memory is `unlimited`."""
        expect_shape("keys", keys, "BLNHE", [None] * 5)
        expect_shape("values", values, "BLNHE", keys.shape)
        expect_shape("count", count, "B", keys.shape[:1])
        return cls(None if unlimited else int(keys.shape[1]))._holding(
            keys.contiguous(), values.contiguous(), count.long().contiguous()
        )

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
        """A memory that has its shape before its first frame, so that one compiled step serves the whole clip."""
        memory = cls(capacity)
        keys, values = (
            torch.zeros(batch, capacity or 0, slots, heads, width, dtype=dtype, device=device) for _ in "kv"
        )
        # Later rings carry gradients; if this one differed, the second step would compile again.
        keys, values = (ring.requires_grad_(torch.is_grad_enabled()) for ring in (keys, values))
        return memory._holding(keys, values, torch.zeros(batch, dtype=torch.int64, device=device))

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """`(keys, values, count)`, for code that only follows tensors, such as a reentrant checkpoint."""
        if self._tensors is None:
            raise RuntimeError("this memory has no frame yet, and so no shape; append one first")
        keys, values, count = self._tensors
        if self.capacity is None or keys.shape[1] == self.capacity:
            return self._tensors
        return _lengthened(keys, self.capacity), _lengthened(values, self.capacity), count

    @property
    def keys(self) -> Tensor:
        """[B, L, N, H, E], with frame f at f % L."""
        return self.tensors()[0]

    @property
    def values(self) -> Tensor:
        return self.tensors()[1]

    @property
    def count(self) -> Tensor:
        """[B], the frames written since each sample's last reset."""
        return (self._tensors or self.tensors())[2]

    def append(self, k: Tensor, v: Tensor, *, compact: bool = False) -> "RingMemory":
        """Add a frame's keys and values, each [B, N, H, E], over the oldest frame if the ring is full.

        `compact` is for callers that read `stored()` and not `keys` and `values`.
        """
        expect_shape("k", k, "BNHE", [None] * 4)
        expect_shape("v", v, "BNHE", k.shape)
        self.check_grad_mode(k.requires_grad or v.requires_grad)
        for name, frame in (("k", k), ("v", v)):
            self._check_frame(name, frame, k[:, None] if self._tensors is None else self._tensors[0])
        # A compiled step must see the same shapes at every frame.
        memory = self.with_room(k.shape, k.dtype, k.device, compact and not torch.compiler.is_compiling())
        keys, values, count = memory.stored()
        where = (torch.arange(len(count), device=count.device), count % keys.shape[1])
        if (
            not torch.compiler.is_compiling() and is_transformed() and not self.is_stream
        ):  # under vmap, a batched frame cannot be written into a plain ring
            return self.successor(
                keys.index_put(where, k.to(keys.dtype)), values.index_put(where, v.to(keys.dtype)), count + 1
            )
        keys.index_put_(where, k.to(keys.dtype))
        values.index_put_(where, v.to(keys.dtype))
        count.add_(1)
        return memory

    def reset(self, mask: Tensor | None = None) -> "RingMemory":
        """Forget the samples where `mask`, bool [B], is True; all of them by default."""
        if self._tensors is None:
            return self
        keys, values, count = self._tensors
        if mask is None:
            cleared = torch.zeros_like(count)
        else:
            mask = mask.to(count.device)
            expect_mask("mask", mask, "B", count)
            cleared = count.masked_fill(mask, 0)
        if self.is_stream:
            count.copy_(cleared)
            if mask is None:
                self._most_frames = 0
            return self
        if mask is None:  # nothing of the old clip is left, so let go of its graph and of its length
            batch, _, slots, heads, width = keys.shape
            return self.empty(batch, slots, heads, width, self.capacity, dtype=keys.dtype, device=keys.device)
        length = keys.shape[1]
        if self.capacity is None and len(count) and not (torch.compiler.is_compiling() or is_transformed()):
            length = int(cleared.max())  # every step lengthens an unlimited ring, so drop what no sample holds
        memory = self._holding(keys[:, :length].contiguous(), values[:, :length].contiguous(), cleared)
        memory._written_without_grad = self._written_without_grad or (
            keys.requires_grad and not torch.is_grad_enabled()
        )
        return memory

    def detach(self) -> "RingMemory":
        """The same frames, cut off from autograd, as for truncated backpropagation."""
        if self._tensors is None or self.is_stream:
            return self
        return self._holding(*(x.detach() for x in self._tensors))

    def clone(self) -> "RingMemory":
        """An independent copy. This is how a stream is forked."""
        memory = copy.copy(self)
        if self._tensors is not None:
            memory._tensors = (self._tensors[0].clone(), self._tensors[1].clone(), self._tensors[2].clone())
            memory._written_without_grad |= self._tensors[0].requires_grad and not torch.is_grad_enabled()
        return memory

    def stream(self) -> "RingMemory":
        """A copy for inference, which `append` and `reset` change in place."""
        memory = self.detach().clone()
        memory.is_stream = True
        if self._tensors is not None:
            memory._tensors = memory.tensors()
            memory._most_frames = memory._tensors[0].shape[1] if self.capacity is None else 0
        return memory

    def __getstate__(self) -> dict:
        return vars(self) | {"tape": None}  # it belongs to a graph, and a step without one starts another

    def __repr__(self) -> str:
        shape = None if self._tensors is None else list(self.keys.shape)
        return f"RingMemory(capacity={self.capacity}, shape={shape}, is_stream={self.is_stream})"

    # The rest is for the layers, whose kernels write a frame themselves.

    def stored(self) -> Any:
        """Like `tensors()`, but the ring may lack its unwritten end. Three Nones before the first frame."""
        return self._tensors or (None, None, None)

    def takes(self, frame: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
        """Whether the ring is of exactly this kind."""
        if self._tensors is None:
            return True
        keys, values, count = self._tensors
        shape = keys.shape
        alike = values.shape == shape and keys.dtype == values.dtype == dtype and count.dtype == torch.int64
        fits = (
            (shape[0], *shape[2:]) == frame
            and count.shape == shape[:1]
            and keys.device == values.device == count.device == device
        )
        return alike and fits and keys.is_contiguous() and values.is_contiguous() and count.is_contiguous()

    def next_length(self) -> int:
        """Of the shortest ring that holds one more frame."""
        length = 1 if self._tensors is None else self._tensors[0].shape[1] + 1
        return length if self.capacity is None else min(length, self.capacity)

    def successor(self, keys: Tensor, values: Tensor, count: Tensor, tape: Any = None) -> "RingMemory":
        memory = self._holding(keys, values, count)
        memory.tape, memory._written_without_grad = tape, not torch.is_grad_enabled()
        return memory

    def with_room(self, frame: Sequence[int], dtype: torch.dtype, device: torch.device, compact: bool) -> "RingMemory":
        """The memory into whose tensors the next frame is to be written: a copy, unless this is a stream."""
        if self.is_stream and self._tensors is not None and self.capacity is not None:
            return self
        if self._tensors is None:
            keys = values = torch.empty(frame[0], 0, *frame[1:], dtype=dtype, device=device)
            count = torch.zeros(frame[0], dtype=torch.int64, device=device)
        else:
            keys, values, count = self._tensors
        if not self.is_stream:
            length = self.next_length() if compact or self.capacity is None else self.capacity
            return self.successor(_lengthened(keys, length), _lengthened(values, length), count.clone())
        if self.capacity is None and keys.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("an unlimited stream grows, so it cannot be captured; give it a capacity")
        if self._most_frames >= keys.shape[1]:
            # The bound misses resets, so look before growing. Keeping half free makes both rare.
            if self._most_frames and len(count) and not torch.compiler.is_compiling():
                self._most_frames = int(count.max())
            length = self.capacity or max(1, 2 * self._most_frames)
            if length > keys.shape[1]:
                self._tensors = _lengthened(keys, length), _lengthened(values, length), count
        if self.capacity is None:
            self._most_frames += 1
        return self

    def _holding(self, keys: Tensor, values: Tensor, count: Tensor) -> "RingMemory":
        memory = RingMemory(self.capacity)
        memory._tensors = (keys, values, count)
        return memory

    def check_grad_mode(self, frame_needs_grad: bool) -> None:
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
    def _check_frame(name: str, frame: Tensor, ring: Tensor) -> None:
        held = (ring.shape[0], *ring.shape[2:])
        if frame.shape != held:
            raise ValueError(
                f"the memory holds frames of [B, N, H, E] = {list(held)}, but {name} is {list(frame.shape)}; "
                "start a new memory for a new clip"
            )
        if frame.device != ring.device:
            raise ValueError(f"the memory is on {ring.device}, but {name} is on {frame.device}")
        if frame.dtype != ring.dtype and autocast_dtype(ring.device.type) is None:
            raise TypeError(f"the memory holds {ring.dtype}, but {name} is {frame.dtype}")


def given_or_new(memory: RingMemory | None, capacity: int | None) -> RingMemory:
    if memory is not None and not isinstance(memory, RingMemory):
        raise TypeError(f"memory must be a RingMemory or None, got {type(memory).__name__}")
    return RingMemory(capacity) if memory is None else memory


def _lengthened(ring: Tensor, length: int) -> Tensor:
    """A copy with zeros at the end."""
    if length == ring.shape[1]:
        return ring.clone()
    return torch.cat([ring, ring.new_zeros(ring.shape[0], length - ring.shape[1], *ring.shape[2:])], 1)


def _flatten(memory: RingMemory) -> tuple[list[Tensor], list]:
    """The context is the same after a step as before it, so that an exported step can take its own output."""
    return list((memory._tensors and memory.tensors()) or ()), [memory.capacity, memory.is_stream]


def _flatten_with_names(memory: RingMemory) -> tuple[list, list]:
    tensors, context = _flatten(memory)
    return list(zip(map(_pytree.GetAttrKey, ("keys", "values", "count")), tensors, strict=False)), context


def _unflatten(leaves: Iterable[Any], context: list) -> RingMemory:
    memory, tensors = RingMemory(context[0]), tuple(leaves)
    memory.is_stream, memory._tensors = context[1], tensors or None
    if tensors and isinstance(tensors[0], Tensor) and memory.is_stream and memory.capacity is None:
        memory._most_frames = tensors[0].shape[1]
    return memory


# So that DistributedDataParallel, torch.func and torch.export see the tensors inside.
_pytree.register_pytree_node(
    RingMemory,
    _flatten,
    _unflatten,
    serialized_type_name="statm_kernels.RingMemory",
    flatten_with_keys_fn=_flatten_with_names,
)
torch.serialization.add_safe_globals([RingMemory])  # it holds only tensors and numbers
