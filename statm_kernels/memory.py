"""The memory of past frames: a ring of projected keys and values."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

from statm_kernels.ops.checks import expect_mask, expect_positive, expect_shape
from statm_kernels.ops.fused_op import autocast_dtype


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
        self._tensors: tuple[Tensor, Tensor, Tensor] | None = None
        self._written_without_grad = False
        # For an unlimited stream: a bound on `count` that is known without reading the device.
        self._most_frames = 0

    @classmethod
    def from_tensors(cls, keys: Tensor, values: Tensor, count: Tensor, *, unlimited: bool = False) -> "RingMemory":
        """The inverse of `tensors()`. The capacity is L unless the memory is `unlimited`."""
        expect_shape("keys", keys, "BLNHE", [None] * 5)
        expect_shape("values", values, "BLNHE", keys.shape)
        expect_shape("count", count, "B", keys.shape[:1])
        return cls(None if unlimited else int(keys.shape[1]))._holding(keys, values, count.long())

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
        return self._tensors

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
        return self.tensors()[2]

    def append(self, k: Tensor, v: Tensor) -> "RingMemory":
        """Add a frame's keys and values, each [B, N, H, E], over the oldest frame if the ring is full."""
        keys, values, count = self._rings_for(k, v)
        where = (torch.arange(len(count), device=count.device), count % keys.shape[1])
        k, v = k.to(keys.dtype), v.to(keys.dtype)
        if not self.is_stream:
            memory = self._holding(keys.index_put(where, k), values.index_put(where, v), count + 1)
            memory._written_without_grad = not torch.is_grad_enabled()
            return memory
        keys.index_put_(where, k)
        values.index_put_(where, v)
        count.add_(1)
        return self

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
        memory = self._holding(keys, values, cleared)
        memory._written_without_grad = self._written_without_grad or (
            keys.requires_grad and not torch.is_grad_enabled()
        )
        return memory

    def detach(self) -> "RingMemory":
        """The same frames, cut off from autograd, as for truncated backpropagation."""
        if self._tensors is None or self.is_stream:
            return self
        return self._holding(self.keys.detach(), self.values.detach(), self.count)

    def clone(self) -> "RingMemory":
        """An independent copy. This is how a stream is forked."""
        memory = copy.copy(self)
        if self._tensors is not None:
            memory._tensors = (self.keys.clone(), self.values.clone(), self.count.clone())
            memory._written_without_grad |= self.keys.requires_grad and not torch.is_grad_enabled()
        return memory

    def stream(self) -> "RingMemory":
        """A copy for inference, which `append` and `reset` change in place, with no host read."""
        memory = self.detach().clone()
        memory.is_stream = True
        if self._tensors is not None and self.capacity is None:
            memory._most_frames = self.keys.shape[1]
        return memory

    def __repr__(self) -> str:
        shape = None if self._tensors is None else list(self.keys.shape)
        return f"RingMemory(capacity={self.capacity}, shape={shape}, is_stream={self.is_stream})"

    def _holding(self, keys: Tensor, values: Tensor, count: Tensor) -> "RingMemory":
        memory = RingMemory(self.capacity)
        memory._tensors = (keys, values, count)
        return memory

    def _rings_for(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tensors to write the frame `k`, `v` into, once it is clear that it may be written."""
        expect_shape("k", k, "BNHE", [None] * 4)
        expect_shape("v", v, "BNHE", k.shape)
        self._check_grad_mode(k.requires_grad or v.requires_grad)
        if self._tensors is None:
            shape = (k.shape[0], self.capacity or 0, *k.shape[1:])
            keys, values, count = k.new_zeros(shape), k.new_zeros(shape), k.new_zeros(shape[:1], dtype=torch.int64)
        else:
            keys, values, count = self._tensors
        for name, frame in (("k", k), ("v", v)):
            self._check_frame(name, frame, keys)
        if self.capacity is None and not (self.is_stream and self._most_frames < keys.shape[1]):
            if self.is_stream and keys.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("an unlimited stream grows, so it cannot be captured; give it a capacity")
            # A stream doubles, which keeps the cost of copying constant per frame.
            padding = (0, 0, 0, 0, 0, 0, 0, max(keys.shape[1], 1) if self.is_stream else 1)
            keys, values = functional.pad(keys, padding), functional.pad(values, padding)
        if self.is_stream and (self._tensors is None or self.capacity is None):
            self._tensors = (keys, values, count)
            self._most_frames += 1
        return keys, values, count

    def _check_grad_mode(self, frame_needs_grad: bool) -> None:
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


def _flatten(memory: RingMemory) -> tuple[list[Tensor], tuple]:
    return list(memory._tensors or ()), (
        memory.capacity,
        memory.is_stream,
        memory._written_without_grad,
        memory._most_frames,
    )


def _unflatten(tensors: Iterable[Tensor], context: tuple) -> RingMemory:
    memory = RingMemory(context[0])
    memory.is_stream, memory._written_without_grad, memory._most_frames = context[1:]
    memory._tensors = tuple(tensors) or None  # type: ignore[assignment]
    return memory


# So that DistributedDataParallel, torch.func and torch.export see the tensors inside.
_pytree.register_pytree_node(
    RingMemory,
    _flatten,
    _unflatten,
    serialized_type_name="statm_kernels.RingMemory",
    flatten_with_keys_fn=lambda memory: (
        [
            (_pytree.GetAttrKey(name), x)
            for name, x in zip(("keys", "values", "count"), _flatten(memory)[0], strict=False)
        ],
        _flatten(memory)[1],
    ),
)
