"""Slot attention's core in plain PyTorch. This defines what the kernels compute."""

import torch
from torch import Tensor
from torch.nn import functional

from statm_kernels.ops.slot.arguments import Inputs, Options


def slot_reference(inputs: Inputs, options: Options) -> list[Tensor]:
    """The updates, and the masks if they are asked for."""
    q, k, v, norm_weight, norm_bias, slot_mask = inputs
    scale, weight_epsilon, total_epsilon, norm_eps = options.numbers(q.shape[-1])
    if norm_weight is not None:
        k = functional.layer_norm(k, k.shape[-1:], norm_weight, norm_bias, norm_eps)
    if slot_mask is None:
        masks = (q * scale @ k.mT).softmax(1)
        weights = masks + weight_epsilon
    else:
        shown = slot_mask[:, :, None]
        logits = torch.where(shown, q, 0) * scale @ k.mT
        # With no slot shown, the softmax stays finite.
        hidden = ~shown & shown.any(1, keepdim=True)
        masks = logits.masked_fill(hidden, -torch.inf).softmax(1) * shown
        weights = (masks + weight_epsilon) * shown
    total = weights.sum(2, keepdim=True) + total_epsilon
    updates = weights @ (k if v is None else v) / torch.where(total == 0, 1, total)
    return [updates, masks] if options.return_masks else [updates]
