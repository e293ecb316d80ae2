"""What follows a decoder's last convolution, in one pass over its output: the bias, the ReLU and the readout."""

from statm_kernels.ops.readout.op import rectified_readout

__all__ = ["rectified_readout"]
