"""Going away: import from `conv`."""

from statm_kernels.layers.conv import Conv

__all__ = ["Conv"]
