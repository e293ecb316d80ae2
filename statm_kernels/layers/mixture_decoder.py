"""`MixtureDecoder`: each slot is decoded alone, and a softmax over slots mixes them into one image.

Shapes: F frames, N slots in a frame, S slots that are decoded, D slot size, P pixels.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.runtime.backend import shortcuts_allowed
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.chunked_sum import chunked_sum
from statm_kernels.runtime.unmodified import only_hooks_differ

# Slots x pixels decoded at once. On a CPU a layer's output then stays near the cache; a GPU needs more to be busy.
_CHUNK_PIXELS = {"cpu": 1 << 17, "other": 1 << 21}


class _Chunk(NamedTuple):
    """Whole frames that are decoded together."""

    frames: slice
    size: int  # S, the number of slots that are decoded
    sources: Tensor  # [F, N]: for each slot, which of those S gives its output
    has_copies: bool  # whether two slots may have the same source


class _Mixture(NamedTuple):
    masks: Tensor  # [F, N, P]
    image: Tensor  # [F, channels, P]


class MixtureDecoder(nn.Module):
    """The base of slot decoders. It works through the frames in chunks, and decodes no slot twice.

    A subclass says how one slot is decoded, in two ways: `call_layers` calls its layers, and `decode` reads their
    weights. Chunks need the second. If a layer has been edited, all slots go through `call_layers` at once.

    Every method takes `slots`, [..., N, D], and `absent`, bool and broadcastable to [..., N]. That marks slots which
    are copies of their frame's slot 0, as those of absent objects are. They tie with it exactly, and it gets their
    gradients.

    Args:
        dim: the slot size D.
        size, channels: the side and the channels of the image.
    """

    def __init__(self, dim: int, size: int, channels: int) -> None:
        super().__init__()
        self.dim = dim
        self.size = size
        self.channels = channels

    def has_unmodified_layers(self) -> bool:
        """Whether `decode` computes what `call_layers` does."""
        raise NotImplementedError

    def call_layers(self, slots: Tensor) -> Tensor:
        """From [S, D] to [S, 1 + channels, P], the mask's logit first, by calling every layer."""
        raise NotImplementedError

    def shared(self) -> list[Tensor]:
        """All that `decode` needs of the weights. It is computed once for all chunks."""
        raise NotImplementedError

    def decode(self, slots: Tensor, shared: Sequence[Tensor], outputs: int) -> Tensor:
        """`call_layers(slots)[:, :outputs]`, from the tensors of `shared()` alone."""
        raise NotImplementedError

    def forward(self, slots: Tensor, absent: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The masks, [..., N, size, size], and the image, [..., channels, size, size]."""
        parts = (_mix(decoded) for decoded in self._decode_chunks(slots, absent, outputs=1 + self.channels))
        masks, image = self._join(parts, slots)
        return masks, image

    def masks(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """The masks alone, [..., N, size, size]."""
        if only_hooks_differ(self, MixtureDecoder):
            masks, _ = self(slots, absent)
            return masks
        parts = ([_mix(logits).masks] for logits in self._decode_chunks(slots, absent, outputs=1))
        (masks,) = self._join(parts, slots)
        return masks

    @torch.no_grad()
    def labels(self, slots: Tensor, absent: Tensor | None = None) -> Tensor:
        """Each pixel's slot, [..., size, size]. A tie goes to the lowest."""
        if only_hooks_differ(self, MixtureDecoder):
            masks, _ = self(slots, absent)
            return masks.max(dim=-3).indices
        parts = ([logits.squeeze(2).max(dim=1).indices] for logits in self._decode_chunks(slots, absent, outputs=1))
        (labels,) = self._join(parts, slots)
        return labels

    def squared_error(
        self, slots: Tensor, target: Tensor, absent: Tensor | None = None, counted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The image's squared error summed over everything; and its sum in each channel, which has no gradient.

        A chunk is differentiated as soon as it is decoded, so memory does not grow with the frames.

        Args:
            target: [..., channels, size, size]. It gets no gradient.
            counted: bool [...]; leaves out the frames marked False.
        """
        leading = slots.shape[:-2]
        expected = (*leading, self.channels, self.size, self.size)
        if target.shape != expected:
            raise ValueError(f"target must have shape {list(expected)}, got {list(target.shape)}")
        target = target.detach().reshape(-1, self.channels, self.size**2)
        counted = None if counted is None else counted.expand(leading).reshape(-1, 1, 1)

        def channel_errors(image: Tensor, frames: slice) -> Tensor:
            error = image - target[frames]
            if counted is not None:
                error = torch.where(counted[frames], error, 0)
            return error.square().sum((0, 2))

        hooked = only_hooks_differ(self, MixtureDecoder)
        if hooked or not self.reads_weights():
            _, image = self(slots, absent) if hooked else MixtureDecoder.forward(self, slots, absent)
            by_channel = channel_errors(image.reshape(target.shape), slice(None))
            return by_channel.sum(), by_channel.detach()

        rows, chunks = self._split(slots, absent, one_chunk=torch.compiler.is_compiling())

        def chunk_errors(index: int, chunk_rows: Tensor, shared: Sequence[Tensor]) -> Tensor:
            chunk = chunks[index]
            decoded = _by_frame(self.decode(chunk_rows, shared, 1 + self.channels), chunk)
            return channel_errors(_mix(decoded).image, chunk.frames)

        return chunked_sum(chunk_errors, rows, [chunk.size for chunk in chunks], self.shared(), repeatable=True)

    def reads_weights(self) -> bool:
        """Whether this call takes `decode`, and not `call_layers`."""
        return shortcuts_allowed() and self.has_unmodified_layers()

    def _split(self, slots: Tensor, absent: Tensor | None, one_chunk: bool) -> tuple[Tensor, list[_Chunk]]:
        """The slots to decode, [S, D], and their chunks.

        With `one_chunk`, absent slots are decoded too, so that no shape depends on the data. Otherwise leaving them out
        costs one read of the device.
        """
        if slots.ndim < 2 or slots.shape[-1] != self.dim or slots.shape[-2] == 0:
            raise ValueError(f"slots must have shape [..., N, D={self.dim}] with N >= 1, got {list(slots.shape)}")
        rows = slots.reshape(-1, self.dim)
        slot_count = slots.shape[-2]
        sources = torch.arange(len(rows), device=slots.device).view(-1, slot_count)
        rows_by_frame = [slot_count] * (len(rows) // slot_count)
        if absent is not None:
            if absent.dtype != torch.bool:
                raise TypeError(f"absent must be torch.bool, got {absent.dtype}")
            expect_shape("absent", absent.reshape(-1, *absent.shape[-1:]), "FN", (None, slot_count))
            is_first = sources % slot_count == 0
            present = is_first | ~absent.expand(slots.shape[:-1]).reshape(-1, slot_count)
            if not one_chunk:
                rows_by_frame = present.sum(dim=1).tolist()
                sources = present.flatten().cumsum(0).view_as(present) - 1
                rows = rows.index_select(0, present.flatten().nonzero_static(size=sum(rows_by_frame))[:, 0])
            sources = torch.where(present, sources, sources[:, :1])
        if one_chunk or not rows_by_frame:
            return rows, [_Chunk(slice(None), len(rows), sources, has_copies=absent is not None)]
        max_rows = _CHUNK_PIXELS["cpu" if slots.is_cpu else "other"] // self.size**2
        return rows, _group_frames(rows_by_frame, sources, max_rows)

    def _decode_chunks(self, slots: Tensor, absent: Tensor | None, outputs: int) -> Iterator[Tensor]:
        """Each chunk's [F, N, outputs, P], in turn."""
        if not self.reads_weights():
            rows, (chunk,) = self._split(slots, absent, one_chunk=True)
            yield _by_frame(self.call_layers(rows)[:, :outputs], chunk)
            return
        rows, chunks = self._split(slots, absent, one_chunk=torch.compiler.is_compiling())
        shared = self.shared()
        for chunk_rows, chunk in zip(rows.split([chunk.size for chunk in chunks]), chunks, strict=True):
            yield _by_frame(self.decode(chunk_rows, shared, outputs), chunk)

    def _join(self, parts: Iterator[Sequence[Tensor]], slots: Tensor) -> list[Tensor]:
        """The chunks' results, each [F, ..., P], as whole images with the leading axes of `slots`."""
        leading = slots.shape[:-2]
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            joined = [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
        else:  # written in place, as `cat` would hold everything twice
            joined = []
            start = 0
            for part in parts:
                joined = joined or [piece.new_empty(leading.numel(), *piece.shape[1:]) for piece in part]
                end = start + len(part[0])
                for whole, piece in zip(joined, part, strict=True):
                    whole[start:end] = piece
                start = end
        return [x.view(*leading, *x.shape[1:-1], self.size, self.size) for x in joined]


def _group_frames(rows_by_frame: list[int], sources: Tensor, max_rows: int) -> list[_Chunk]:
    """Chunks of consecutive frames, each with at most `max_rows` slots to decode, or else with a single frame."""
    frame_count, slot_count = sources.shape
    chunks = []
    start = 0
    earlier_rows = 0
    while start < frame_count:
        end = start + 1
        size = rows_by_frame[start]
        while end < frame_count and size + rows_by_frame[end] <= max_rows:
            size += rows_by_frame[end]
            end += 1
        has_copies = size < (end - start) * slot_count
        chunks.append(_Chunk(slice(start, end), size, sources[start:end] - earlier_rows, has_copies))
        start = end
        earlier_rows += size
    return chunks


def _by_frame(decoded: Tensor, chunk: _Chunk) -> Tensor:
    """From [S, outputs, P] to [F, N, outputs, P], with the absent slots filled in."""
    if chunk.has_copies:
        decoded = decoded.index_select(0, chunk.sources.flatten())
    return decoded.unflatten(0, chunk.sources.shape)


def _mix(decoded: Tensor) -> _Mixture:
    """`decoded` is [F, N, 1 + channels, P], the mask's logit first."""
    logits, colours = decoded.split([1, decoded.shape[2] - 1], dim=2)
    masks = logits.softmax(dim=1)
    return _Mixture(masks=masks[:, :, 0], image=(masks * colours).sum(dim=1))
