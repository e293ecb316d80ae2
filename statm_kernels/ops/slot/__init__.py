"""Slot attention's core: a softmax over slots, then each slot's weighted mean over positions."""

from statm_kernels.ops.slot.op import slot_attention

__all__ = ["slot_attention"]
