"""Runs a layer that is written for one frame on all frames of a clip at once."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from statm_kernels.runtime.checks import expect_mask, expect_shape


class WholeClip(NamedTuple):
    """Passed in place of a memory, to say that the batch holds all frames of a clip: [T * B, N, D]."""

    frames: int


def expect_clip(clip: Tensor, dim: int) -> None:
    """Raise unless `clip` is [B, T, N, dim], with at least one frame."""
    expect_shape("clip", clip, "BTND", (None, None, None, dim))
    if clip.shape[1] == 0:
        raise ValueError("clip must have at least one frame")


def over_clip(
    step: Callable[..., tuple[Tensor, object]],
    clip: Tensor,
    dim: int,
    slot_mask: Tensor | None,
    **keywords: Tensor | None,
) -> Tensor:
    """Call `step`, a layer built on `TimeSpaceAttention`, once for all frames of `clip`, [B, T, N, dim]."""
    expect_clip(clip, dim)
    if slot_mask is not None:
        expect_mask("slot_mask", slot_mask, "BN", clip[:, 0])
    memory = WholeClip(frames=clip.shape[1])

    def run(slots: Tensor, mask: Tensor | None) -> Tensor:
        out, _ = step(slots, memory, slot_mask=mask, **keywords)
        return out

    return with_frames_in_batch(run, clip, slot_mask)


def with_frames_in_batch(
    run: Callable[[Tensor, Tensor | None], Tensor], clip: Tensor, slot_mask: Tensor | None
) -> Tensor:
    """Call `run(slots, mask)` with the clip as one batch, [T * B, N, D], and return its result as [B, T, N, D]."""
    batch, frames = clip.shape[:2]
    slots = clip.transpose(0, 1).flatten(0, 1)
    mask = None if slot_mask is None else slot_mask.repeat(frames, 1)
    return run(slots, mask).unflatten(0, (frames, batch)).transpose(0, 1).contiguous()
