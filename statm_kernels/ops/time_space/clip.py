"""Temporal attention for all frames of a clip at once, as sliding windows through the op."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.time_space.arguments import Inputs, Options
from statm_kernels.ops.time_space.op import MAX_SLOTS, OP, time_space_attention
from statm_kernels.runtime.dropout import draw_seed


def by_slot(x: Tensor, frames: int) -> Tensor:
    """[T * B, N, ...] to [B * N, T, ...], as a view."""
    return x.unflatten(0, (frames, -1)).flatten(1, 2).transpose(0, 1)


def clip_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    frames: int,
    capacity: int | None,
    *,
    temporal: str,
    dropout_p: float,
    slot_mask: Tensor | None = None,
    age_keys: Tensor | None = None,
    age_values: Tensor | None = None,
) -> Tensor:
    """What `frames` steps from an empty memory would give. Tensors are [T * B, N, H, E], frame by frame."""
    window = min(frames, capacity or frames)
    if temporal == "cs" and frames <= MAX_SLOTS and age_keys is None and age_values is None:
        # A slot's frames attend to one another as the slots of a frame do, within a band.
        seed = draw_seed(q.device) if dropout_p else None
        inputs = Inputs(q=by_slot(q, frames), k=by_slot(k, frames), v=by_slot(v, frames), seed=seed)
        (out,) = OP(inputs, Options(temporal=temporal, dropout_p=dropout_p, window=window))
        return out.transpose(0, 1).reshape(q.shape)

    # With time reversed, each frame's past starts at that frame, and all the rings are one strided view.
    def reverse(x: Tensor) -> Tensor:
        return x.unflatten(0, (frames, -1)).flip(0)

    def rings(x: Tensor, by_age: Tensor | None) -> Tensor:
        padded = functional.pad(reverse(x), (0, 0) * 4 + (0, window - 1))  # after the last frame
        view = padded.unfold(0, window, 1).movedim(-1, 2).flatten(0, 1)  # [T * B, window, N, H, E]
        return view if by_age is None else view + by_age[:window, None]

    count = torch.arange(frames, 0, -1, device=q.device).repeat_interleave(q.shape[0] // frames)
    out = time_space_attention(
        q_time=reverse(q).flatten(0, 1),
        keys=rings(k, age_keys),
        values=rings(v, age_values),
        q=None,
        k=None,
        v=None,
        count=count,
        temporal=temporal,
        dropout_p=dropout_p,
        slot_mask=slot_mask,
    )
    return reverse(out).flatten(0, 1)
