"""A linear layer, with an optional ReLU."""

from statm_kernels.ops.linear.op import linear

__all__ = ["linear"]
