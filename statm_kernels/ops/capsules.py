"""How tensors reach the C++ module."""

import importlib

from torch.utils.dlpack import to_dlpack

from statm_kernels.ops.layout_cache import Tensors

cpu = importlib.import_module("statm_kernels._cpu")


def capsules(tensors: Tensors) -> list:
    return [x if x is None else to_dlpack(x) for x in tensors]
