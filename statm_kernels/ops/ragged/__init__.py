"""Full attention inside each of many groups of rows."""

from statm_kernels.ops.ragged.op import ragged_attention

__all__ = ["ragged_attention"]
