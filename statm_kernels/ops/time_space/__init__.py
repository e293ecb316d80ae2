"""Temporal attention over a ring-buffer memory and spatial attention across slots, fused."""

from statm_kernels.ops.time_space.op import time_space_attention

__all__ = ["time_space_attention"]
