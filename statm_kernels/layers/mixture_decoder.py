"""`MixtureDecoder`: each slot is decoded alone, and a softmax over slots mixes them into one image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.ops.chunked_sum.op import chunked_sum
from statm_kernels.runtime import backend
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.unmodified import only_hooks_differ

# Slots x pixels decoded at once. On a CPU a layer's output then stays near the cache; a GPU needs more to be busy.
_CHUNK_PIXELS = {"cpu": 1 << 17, "other": 1 << 21}


class _Chunk(NamedTuple):
    frames: slice
    size: int  # the slots that are decoded
    places: Tensor  # [frames, N]: for each slot, which of those it is
    has_copies: bool  # whether two slots may have the same place


class MixtureDecoder(nn.Module):
    """A subclass says how one slot is decoded. This works through frames in chunks, and decodes no slot twice.

    Slots are [..., N, D]. `absent`, bool and broadcastable to [..., N], marks slots that are copies of their frame's
    slot 0, as those of absent objects are. They tie with it exactly, and it gets their gradients.

    Chunks need the layers' weights. If a layer has been edited, all slots go through the layers at once instead.
    """

    def __init__(self, dim: int, size: int, channels: int) -> None:
        super().__init__()
        self.dim, self.size, self.channels = dim, size, channels

    def has_unmodified_layers(self) -> bool:
        """Whether `decode` computes what `call_layers` does."""
        raise NotImplementedError

    def call_layers(self, slots: Tensor) -> Tensor:
        """[S, D] to [S, 1 + channels, size * size], the mask's logit first, by calling every layer."""
        raise NotImplementedError

    def shared(self) -> list[Tensor]:
        """All that `decode` needs of the weights. It is computed once for all chunks."""
        raise NotImplementedError

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        """The first `outputs` planes of `call_layers`, from the weights alone."""
        raise NotImplementedError

    def forward(self, slots: Tensor, absent: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The masks, [..., N, size, size], and the image, [..., channels, size, size]."""
        parts = (_mixed(decoded) for decoded in self._decoded(slots, absent, 1 + self.channels))
        masks, image = self._collected(parts, slots)
        return masks, image

    def masks(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        if only_hooks_differ(self, MixtureDecoder):
            return self(slots, absent)[0]
        return self._collected((_mixed(decoded)[:1] for decoded in self._decoded(slots, absent, 1)), slots)[0]

    @torch.no_grad()
    def labels(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """Each pixel's slot, [..., size, size]. A tie goes to the lowest."""
        if only_hooks_differ(self, MixtureDecoder):
            return self(slots, absent)[0].max(dim=-3).indices
        parts = ([decoded[:, :, 0].max(dim=1).indices] for decoded in self._decoded(slots, absent, 1))
        return self._collected(parts, slots)[0]

    def squared_error(
        self, slots: Tensor, target: Tensor, absent: Tensor | None = None, counted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The image's squared error summed over everything; and its sum in each channel, which has no gradient.

        A chunk is differentiated as soon as it is decoded, so memory does not grow with the frames. `target` gets no
        gradient. `counted`, bool [...], leaves out the frames marked False.
        """
        if target.shape != (*slots.shape[:-2], self.channels, self.size, self.size):
            expected = [*slots.shape[:-2], self.channels, self.size, self.size]
            raise ValueError(f"target must have shape {expected}, got {list(target.shape)}")
        target = target.detach().reshape(-1, self.channels, self.size**2)
        counted = None if counted is None else counted.expand(slots.shape[:-2]).reshape(-1, 1, 1)

        def errors(image: Tensor, frames: slice) -> Tensor:
            error = image - target[frames]
            return (error if counted is None else torch.where(counted[frames], error, 0)).square().sum((0, 2))

        hooked = only_hooks_differ(self, MixtureDecoder)
        if hooked or not self.reads_weights():
            _, image = self(slots, absent) if hooked else MixtureDecoder.forward(self, slots, absent)
            by_channel = errors(image.reshape(target.shape), slice(None))
            return by_channel.sum(), by_channel.detach()
        rows, chunks = self._chunks(slots, absent, whole=torch.compiler.is_compiling())

        def chunk_errors(number: int, rows: Tensor, shared: Sequence[Tensor]) -> Tensor:
            _, image = _mixed(_spread(self.decode(rows, shared, 1 + self.channels), chunks[number]))
            return errors(image, chunks[number].frames)

        return chunked_sum(chunk_errors, rows, [chunk.size for chunk in chunks], self.shared(), repeatable=True)

    def reads_weights(self) -> bool:
        """Whether this call takes `decode`, and not `call_layers`."""
        return backend.requested != "reference" and self.has_unmodified_layers()

    def _chunks(self, slots: Tensor, absent: Tensor | None, whole: bool) -> tuple[Tensor, list[_Chunk]]:
        """The slots to decode, [S, D], and their chunks of whole frames: one chunk with all slots if `whole`.

        Otherwise `absent` costs one read of the device.
        """
        if slots.ndim < 2 or slots.shape[-1] != self.dim or slots.shape[-2] == 0:
            raise ValueError(f"slots must have shape [..., N, D={self.dim}] with N >= 1, got {list(slots.shape)}")
        rows, count = slots.reshape(-1, self.dim), slots.shape[-2]
        places, sizes = torch.arange(len(rows), device=slots.device).view(-1, count), [count] * (len(rows) // count)
        if absent is not None:
            if absent.dtype != torch.bool:
                raise TypeError(f"absent must be torch.bool, got {absent.dtype}")
            expect_shape("absent", absent.reshape(-1, *absent.shape[-1:]), "FN", (None, count))
            own = ~absent.expand(slots.shape[:-1]).reshape(-1, count) | (places % count == 0)
            if not whole:
                sizes, places = own.sum(dim=1).tolist(), own.flatten().cumsum(0).view_as(own) - 1
                rows = rows.index_select(0, own.flatten().nonzero_static(size=sum(sizes))[:, 0])
            places = torch.where(own, places, places[:, :1])
        if whole or not sizes:
            return rows, [_Chunk(slice(None), len(rows), places, has_copies=absent is not None)]
        most, chunks = _CHUNK_PIXELS["cpu" if slots.is_cpu else "other"] // self.size**2, []
        start = done = size = 0
        for frame, (here, following) in enumerate(zip(sizes, [*sizes[1:], None], strict=True), 1):
            size += here
            if following is None or size + following > most:
                has_copies = size < (frame - start) * count
                chunks.append(_Chunk(slice(start, frame), size, places[start:frame] - done, has_copies))
                start, done, size = frame, done + size, 0
        return rows, chunks

    def _decoded(self, slots: Tensor, absent: Tensor | None, outputs: int) -> Iterator[Tensor]:
        if not self.reads_weights():
            rows, (chunk,) = self._chunks(slots, absent, whole=True)
            yield _spread(self.call_layers(rows)[:, :outputs], chunk)
            return
        rows, chunks = self._chunks(slots, absent, whole=torch.compiler.is_compiling())
        shared = self.shared()
        for some, chunk in zip(rows.split([chunk.size for chunk in chunks]), chunks, strict=True):
            yield _spread(self.decode(some, shared, outputs), chunk)

    def _collected(self, parts: Iterator[Sequence[Tensor]], slots: Tensor) -> list[Tensor]:
        """The chunks' results, [frames, ..., pixels], as whole images with the leading axes of `slots`."""
        lead = slots.shape[:-2]
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            joined = [torch.cat(each) for each in zip(*parts, strict=True)]
        else:  # written in place, as joining them would hold everything twice
            joined, done = [], 0
            for part in parts:
                joined = joined or [x.new_empty(lead.numel(), *x.shape[1:]) for x in part]
                for whole, x in zip(joined, part, strict=True):
                    whole[done : done + len(x)] = x
                done += len(part[0])
        return [x.view(*lead, *x.shape[1:-1], self.size, self.size) for x in joined]


def _spread(decoded: Tensor, chunk: _Chunk) -> Tensor:
    """[frames, N, outputs, pixels], with the absent slots filled in."""
    if chunk.has_copies:
        decoded = decoded.index_select(0, chunk.places.flatten())
    return decoded.unflatten(0, chunk.places.shape)


def _mixed(decoded: Tensor) -> tuple[Tensor, Tensor]:
    logits, colours = decoded.split([1, decoded.shape[2] - 1], dim=2)
    masks = logits.softmax(dim=1)
    return masks[:, :, 0], (masks * colours).sum(dim=1)
