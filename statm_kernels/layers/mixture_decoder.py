"""`MixtureDecoder`: each slot is decoded alone, and a softmax over slots mixes them into one image.

Shapes: F frames, N slots in a frame, S slots that are decoded, D slot size, P pixels.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.runtime import paths
from statm_kernels.runtime.backend import REFERENCE_CHOSEN, shortcuts_allowed
from statm_kernels.runtime.checks import expect_shape
from statm_kernels.runtime.chunked_sum import chunked_sum
from statm_kernels.runtime.unmodified import only_hooks_differ

# Slots x pixels decoded at once. On a CPU a layer's output then stays near the cache; a GPU needs more to be busy.
_CHUNK_PIXELS = {"cpu": 1 << 17, "other": 1 << 21}
# cuDNN makes a plan for each new batch size. So on a GPU, chunks with absent slots are padded to one of so many sizes.
_PADDED_SIZES = 8


class _Chunk(NamedTuple):
    """Whole frames that are decoded together."""

    frames: slice
    slot_count: int  # N
    size: int  # S, the number of slots that are decoded
    sources: Tensor | None = None  # [F * N]: which of those S gives each slot's output; None if each gives its own


class _Mixture(NamedTuple):
    masks: Tensor  # [F, N, P]
    image: Tensor  # [F, channels, P]


class MixtureDecoder(nn.Module):
    """The base of slot decoders. It works through the frames in chunks, and decodes no slot twice.

    A subclass says how one slot is decoded, in two ways: `call_layers` calls its layers, and `decode` reads their
    weights. Chunks need the second. If a layer has been edited, all slots go through `call_layers` at once.

    Every method takes `slots`, [..., N, D], and `absent`, bool and broadcastable to [..., N]. That marks slots which
    are copies of their frame's slot 0, as those of absent objects are. They tie with it exactly, and it gets their
    gradients. `absent` may be on the CPU beside slots on a GPU, which saves a host sync.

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
        if hooked:
            paths.note(self, "all frames at once", "the decoder is hooked, so its loss keeps every chunk")
        if hooked or not self.reads_weights():
            _, image = self(slots, absent) if hooked else MixtureDecoder.forward(self, slots, absent)
            by_channel = channel_errors(image.reshape(target.shape), slice(None))
            return by_channel.sum(), by_channel.detach()

        # A batch that fits one chunk of a GPU would otherwise keep nearly all that the plain form keeps.
        saves_memory = torch.is_grad_enabled() and not slots.is_cpu
        rows, chunks = self._split(slots, absent, min_chunks=2 if saves_memory else 1)

        def chunk_errors(index: int, chunk_rows: Tensor, shared: Sequence[Tensor]) -> Tensor:
            chunk = chunks[index]
            decoded = _by_frame(self.decode(chunk_rows, shared, 1 + self.channels), chunk)
            return channel_errors(_mix(decoded).image, chunk.frames)

        return chunked_sum(chunk_errors, rows, [chunk.size for chunk in chunks], self.shared(), repeatable=True)

    def reads_weights(self) -> bool:
        """Whether this call takes `decode`, and not `call_layers`."""
        if not shortcuts_allowed():
            paths.note(self, "layer by layer", REFERENCE_CHOSEN)
            return False
        if not self.has_unmodified_layers():
            paths.note(self, "layer by layer", "a layer is hooked or replaced")
            return False
        paths.note(self, "folded, in chunks")
        return True

    def _present(self, slots: Tensor, absent: Tensor | None) -> Tensor | None:
        """Check the arguments, and mark the slots that are no copies: bool [F, N], on the device of `absent`."""
        if slots.ndim < 2 or slots.shape[-1] != self.dim or slots.shape[-2] == 0:
            raise ValueError(f"slots must have shape [..., N, D={self.dim}] with N >= 1, got {list(slots.shape)}")
        if absent is None:
            return None
        if absent.dtype != torch.bool:
            raise TypeError(f"absent must be torch.bool, got {absent.dtype}")
        slot_count = slots.shape[-2]
        expect_shape("absent", absent.reshape(-1, *absent.shape[-1:]), "FN", (None, slot_count))
        is_first = torch.arange(slot_count, device=absent.device) == 0
        return (is_first | ~absent).expand(slots.shape[:-1]).reshape(-1, slot_count)

    def _as_one_chunk(self, slots: Tensor, absent: Tensor | None) -> tuple[Tensor, _Chunk]:
        """All slots, [S, D], and their chunk. Absent slots are decoded too, so that no shape depends on the data."""
        present = self._present(slots, absent)
        rows = slots.reshape(-1, self.dim)
        sources = None
        if present is not None:
            own = torch.arange(rows.shape[0], device=slots.device).view_as(present)
            sources = torch.where(_send(present, slots.device), own, own[:, :1]).flatten()
        return rows, _Chunk(slice(None), slots.shape[-2], rows.shape[0], sources)

    def _split(self, slots: Tensor, absent: Tensor | None, min_chunks: int = 1) -> tuple[Tensor, list[_Chunk]]:
        """The slots to decode, [S, D], and their chunks. The host plans them, so it reads `absent`.

        Args:
            min_chunks: no chunk has more than one part in so many of all slots, unless it is a single frame.
        """
        if torch.compiler.is_compiling() or slots.numel() == 0:
            rows, chunk = self._as_one_chunk(slots, absent)
            return rows, [chunk]
        present = self._present(slots, None if absent is None else absent.cpu())
        rows = slots.reshape(-1, self.dim)
        slot_count = slots.shape[-2]
        frame_count = len(rows) // slot_count
        max_rows = _CHUNK_PIXELS["cpu" if slots.is_cpu else "other"] // self.size**2
        max_rows = min(max_rows, max(frame_count // min_chunks, 1) * slot_count)
        full_chunks = _group_frames([slot_count] * frame_count, slot_count, max_rows)
        if present is None or present.all():
            return rows, full_chunks
        chunks = _group_frames(present.sum(dim=1).tolist(), slot_count, max_rows)
        if not slots.is_cpu:
            chunks = [_padded(chunk, max(max_rows, slot_count)) for chunk in chunks]
            if sum(chunk.size for chunk in chunks) > len(rows):  # too few are absent to pay for the padding
                chunks = full_chunks
        return _without_absent(rows, present, chunks)

    def _decode_chunks(self, slots: Tensor, absent: Tensor | None, outputs: int) -> Iterator[Tensor]:
        """Each chunk's [F, N, outputs, P], in turn."""
        if not self.reads_weights():
            rows, chunk = self._as_one_chunk(slots, absent)
            yield _by_frame(self.call_layers(rows)[:, :outputs], chunk)
            return
        rows, chunks = self._split(slots, absent)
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


def _group_frames(rows_by_frame: list[int], slot_count: int, max_rows: int) -> list[_Chunk]:
    """Chunks of consecutive frames, each with at most `max_rows` slots to decode, or else with a single frame."""
    frame_count = len(rows_by_frame)
    chunks = []
    start = 0
    while start < frame_count:
        end = start + 1
        size = rows_by_frame[start]
        while end < frame_count and size + rows_by_frame[end] <= max_rows:
            size += rows_by_frame[end]
            end += 1
        chunks.append(_Chunk(slice(start, end), slot_count, size))
        start = end
    return chunks


def _padded(chunk: _Chunk, max_size: int) -> _Chunk:
    """The chunk, with its size rounded up to one of `_PADDED_SIZES` that go up to `max_size`."""
    step = math.ceil(max_size / _PADDED_SIZES)
    return chunk._replace(size=min(math.ceil(chunk.size / step) * step, max_size))


def _without_absent(rows: Tensor, present: Tensor, chunks: list[_Chunk]) -> tuple[Tensor, list[_Chunk]]:
    """The rows that `chunks` decode, and those chunks with their `sources`. `present` is [F, N], on the CPU."""
    row_numbers = torch.arange(len(rows), device="cpu").view_as(present)
    decoded = []
    sources = []
    for chunk in chunks:
        is_present = present[chunk.frames]
        needed = row_numbers[chunk.frames][is_present]
        padding = needed[:1].expand(chunk.size - len(needed))  # its outputs are not used
        decoded += [needed, padding]
        places = is_present.flatten().cumsum(0).view_as(is_present) - 1
        sources.append(torch.where(is_present, places, places[:, :1]).flatten())

    # All indices travel in one copy.
    indices = [torch.cat(decoded), *sources]
    decoded_rows, *sent_sources = _send(torch.cat(indices), rows.device).split([len(x) for x in indices])
    with_sources = [
        chunk if chunk.size == len(own) and present[chunk.frames].all() else chunk._replace(sources=own)
        for chunk, own in zip(chunks, sent_sources, strict=True)
    ]
    return rows.index_select(0, decoded_rows), with_sources


def _send(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. The host does not wait for a copy to a GPU."""
    if not (x.is_cpu and device.type == "cuda"):
        return x.to(device)
    pinned = x if torch.compiler.is_compiling() else x.contiguous().pin_memory()
    return pinned.to(device, non_blocking=True)


def _by_frame(decoded: Tensor, chunk: _Chunk) -> Tensor:
    """From [S, outputs, P] to [F, N, outputs, P], with the absent slots filled in."""
    if chunk.sources is not None:
        decoded = decoded.index_select(0, chunk.sources)
    return decoded.unflatten(0, (decoded.shape[0] // chunk.slot_count, chunk.slot_count))


def _mix(decoded: Tensor) -> _Mixture:
    """`decoded` is [F, N, 1 + channels, P], the mask's logit first."""
    logits, colours = decoded.split([1, decoded.shape[2] - 1], dim=2)
    masks = logits.softmax(dim=1)
    return _Mixture(masks=masks[:, :, 0], image=(masks * colours).sum(dim=1))
