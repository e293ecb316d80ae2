"""Going away: import from `statm_kernels.runtime.chunked_sum`."""

from statm_kernels.runtime.chunked_sum import chunked_sum

__all__ = ["chunked_sum"]
