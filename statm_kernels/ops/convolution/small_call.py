"""The call on which `bias_relu`'s compiled kernels are checked."""

from typing import TYPE_CHECKING

from statm_kernels.runtime.small_case import Random, SmallInput

if TYPE_CHECKING:
    from statm_kernels.ops.convolution.bias_relu import Inputs, Options

_ROWS = 277  # several tiles, the last of them partly filled
_COLUMN_PERIOD = 128  # rows that differ by a multiple of this are aligned alike


def small_call(inputs: "Inputs", options: "Options") -> tuple[tuple[SmallInput, ...], "Options"]:
    """A small matrix. The bias is less than the gap of `x`, so their sum stays clear of the ReLU's kink."""
    columns = inputs.bias.numel()
    columns = min(columns, _COLUMN_PERIOD + columns % _COLUMN_PERIOD)
    x = Random((_ROWS, columns), inputs.x.dtype, gap=0.5)
    bias = Random((columns,), inputs.bias.dtype, scale=0.2)
    return (x, bias), options
