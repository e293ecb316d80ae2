"""Keeps our matmul out of the rivals, which run on the sublayers of our own modules."""

import copy
from typing import TypeVar

from torch import nn

from statm_kernels.layers.linear import Linear

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def with_torch_linears(module: ModuleT) -> ModuleT:
    """A copy of `module` that shares its parameters and buffers, with `nn.Linear` in place of our `Linear`.

    `use_backend("reference")` would also choose torch's matmul, but would charge the rival for each choice.
    """
    shared = {id(x): x for x in (*module.parameters(), *module.buffers())}
    plain = copy.deepcopy(module, shared)
    for layer in plain.modules():
        if type(layer) is Linear:
            layer.__class__ = nn.Linear  # type: ignore[assignment]
    return plain
