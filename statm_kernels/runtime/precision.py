"""What the precisions mean.

"float32" is exact. "tf32" lets a GPU round the inputs of float32 matmuls and convolutions to 10 bits of mantissa, and
on a CPU it is "float32". "bfloat16" is autocast, and what that leaves in float32 is exact.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import backends

PRECISIONS = ("float32", "tf32", "bfloat16")

# Each has an `fp32_precision`.
_GPU_OPS: tuple[Any, ...] = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)  # type: ignore[attr-defined]
_CPU_OPS: tuple[Any, ...] = (backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]


@contextmanager
def float32_math(*, tf32: bool) -> Iterator[None]:
    """Within the block, float32 matmuls and convolutions are exact or, with `tf32` and on a GPU, use TF32.

    torch has older flags and newer ones for this, and raises where it reads an older one that disagrees, as Lightning
    does. So both kinds are set, and both are put back as the caller had them.
    """
    ops = (*_GPU_OPS, *_CPU_OPS)
    callers = [op.fp32_precision for op in ops]
    for op in ops:
        op.fp32_precision = "ieee"
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allows_tf32 = backends.cudnn.allow_tf32
    except RuntimeError:  # it disagrees with "ieee"
        cudnn_allows_tf32 = True
    try:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        backends.cudnn.allow_tf32 = tf32
        for op in ops:
            op.fp32_precision = "tf32" if tf32 and op in _GPU_OPS else "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allows_tf32
        for op, precision in zip(ops, callers, strict=True):
            op.fp32_precision = "none"  # inherits from its backend's setting again, where that gives the same
            if op.fp32_precision != precision:
                op.fp32_precision = precision
