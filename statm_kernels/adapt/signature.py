"""What a proof depends on: a call with another signature needs a proof of its own.

Numbers and sizes are no part of it. A replacement meets them in the module's own code, and a scheduled temperature
would otherwise cost a proof at every step.
"""

from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.adapt.adapter import Call
from statm_kernels.runtime.layout_cache import autocast_dtype

STATE_ATTRIBUTE = "_statm_acceleration"
# What every module has, what DataParallel adds to its replicas, and ours.
BOOKKEEPING = frozenset({*vars(nn.Module()), "_is_replica", "_former_parameters", STATE_ATTRIBUTE})
_SWITCHES = (bool, str, Enum)


class Signature(NamedTuple):
    """A call, and the state of the module that takes it."""

    modes: tuple[bool, ...]  # `training` of the module and of each one inside it
    layers: tuple[Hashable, ...]  # the code and the switches of each
    arguments: tuple[object, ...]
    autocast: torch.dtype | None


def signature_of(module: nn.Module, call: Call) -> Signature:
    """The signature of `call`, which has at least one tensor."""
    layers = list(module.modules())
    arguments = (*enumerate(call.args), *call.kwargs.items())
    return Signature(
        modes=tuple(layer.training for layer in layers),
        layers=tuple(map(_layer, layers)),
        arguments=tuple((name, _argument(value)) for name, value in arguments),
        autocast=autocast_dtype(call.tensors()[0].device.type),
    )


def _layer(layer: nn.Module) -> Hashable:
    """None is no switch: a call that stores its attention map over one must not differ from its checkpoint's replay."""
    attributes = vars(layer)
    names = attributes.keys() - BOOKKEEPING
    switches = frozenset((name, attributes[name]) for name in names if isinstance(attributes[name], _SWITCHES))
    # The same before and after `accelerate` has given the layer a subclass.
    host_class = getattr(type(layer), "host_class", type(layer))
    return host_class.forward, switches


def _argument(value: object) -> object:
    if isinstance(value, Tensor):
        return value.device.type, value.dtype, value.ndim
    return value if isinstance(value, _SWITCHES) else type(value)
