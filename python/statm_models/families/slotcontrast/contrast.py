"""The slot-slot contrastive loss."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.toolkit import autocast_disabled


def contrast_loss(slots: Tensor, temperature: float, counted: Tensor | None = None) -> Tensor:
    """The cross-entropy with which each slot picks itself among all of the batch's slots in the frame before.

    Args:
        slots: [B, T, N, D], with T of at least 2.
        counted: bool [B, T]. The slots of a frame marked False neither pick nor can be picked.
    """
    _, frames, slot_count, _ = slots.shape
    if frames < 2:
        raise ValueError("the contrastive loss needs clips of at least 2 frames")
    with autocast_disabled():
        wide = slots.to(torch.promote_types(slots.dtype, torch.float32))
        by_frame = functional.normalize(wide, dim=3).transpose(0, 1).flatten(1, 2)  # [T, B * N, D]
        logits = by_frame[1:] @ by_frame[:-1].mT / temperature  # [T - 1, later, earlier]
    own = logits.diagonal(dim1=1, dim2=2)
    if counted is None:
        return (logits.logsumexp(dim=2) - own).mean()
    present = counted.T[:, :, None].expand(-1, -1, slot_count).flatten(1)  # [T, B * N]
    candidates = logits.masked_fill(~present[:-1, None], torch.finfo(logits.dtype).min)
    pairs = present[1:] & present[:-1]
    return torch.where(pairs, candidates.logsumexp(dim=2) - own, 0).sum() / pairs.sum().clamp(min=1)
