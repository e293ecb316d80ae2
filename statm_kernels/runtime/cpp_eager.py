"""For C++ kernels that stand in for one of torch's own ops, and leave to it every call that they cannot take."""

import torch
from torch import Tensor

from statm_kernels.runtime import backend
from statm_kernels.runtime.layout_cache import is_transformed


def runs_on_cpp(x: Tensor, *others: Tensor | None) -> bool:
    """Whether this is an eager call on plain float32 CPU tensors, which no tracer or mode is watching."""
    if (
        torch.compiler.is_compiling()
        or not x.is_cpu
        or backend.requested not in ("auto", "cpp")
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state() or is_transformed():
        return False
    given = [x, *(each for each in others if each is not None)]
    plain = all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.dtype == torch.float32 for x in given)
    return plain and all(x.numel() for x in given) and backend.choose(backend.requested, x.device) == "cpp"
