"""What a proof depends on: a call with another signature needs a proof of its own."""

from collections.abc import Hashable, Mapping
from enum import Enum
from types import FunctionType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from statm_kernels.adapt.adapter import Call
from statm_kernels.runtime.layout_cache import autocast_dtype

STATE_ATTRIBUTE = "_statm_acceleration"
# What every module has, what DataParallel adds to its replicas, and ours.
BOOKKEEPING = frozenset({*vars(nn.Module()), "_is_replica", "_former_parameters", STATE_ATTRIBUTE})
_SWITCHES = (bool, str, type(None), Enum)
_DEPTH = 3  # how far into containers and configuration objects to look


class Signature(NamedTuple):
    """A call and the state of the module that takes it."""

    modes: tuple[bool, ...]  # `training` of the module and of each one inside it
    layers: tuple[Hashable, ...]
    arguments: Hashable
    autocast: torch.dtype | None


def signature_of(module: nn.Module, call: Call, *, with_numbers: bool) -> Signature:
    """The signature of `call`, which has at least one tensor.

    Args:
        with_numbers: whether numbers and shapes count, or only types and switches.
    """
    layers = list(module.modules())
    describe_layer = _layer_in_full if with_numbers else _layer_switches
    arguments = (*enumerate(call.args), *call.kwargs.items())
    return Signature(
        modes=tuple(layer.training for layer in layers),
        layers=tuple(map(describe_layer, layers)),
        arguments=tuple((name, _argument(value, with_numbers)) for name, value in arguments),
        autocast=autocast_dtype(call.tensors()[0].device.type),
    )


def _host_forward(layer: nn.Module) -> object:
    """The same before and after `accelerate` has given the layer a subclass."""
    return getattr(type(layer), "host_class", type(layer)).forward


def _layer_switches(layer: nn.Module) -> Hashable:
    attributes = vars(layer)
    names = attributes.keys() - BOOKKEEPING
    switches = frozenset((name, attributes[name]) for name in names if isinstance(attributes[name], _SWITCHES))
    return _host_forward(layer), switches


def _layer_in_full(layer: nn.Module) -> Hashable:
    attributes = vars(layer)
    values = frozenset((name, _frozen(attributes[name], _DEPTH)) for name in attributes.keys() - BOOKKEEPING)
    parameters = tuple((name, x.shape, x.dtype) for name, x in layer.named_parameters(recurse=False))
    return _host_forward(layer), values, parameters


def _argument(value: object, with_numbers: bool) -> Hashable:
    if isinstance(value, Tensor):
        return value.device.type, value.dtype, value.shape[1:] if with_numbers else value.ndim
    if with_numbers:
        return _frozen(value, _DEPTH)
    return value if isinstance(value, _SWITCHES) else type(value)


def _frozen(value: object, depth: int) -> Hashable:
    """A hashable stand-in that changes when `value` does. Of a tensor or an opaque object, only its type."""
    if isinstance(value, (*_SWITCHES, int, float, FunctionType, torch.dtype)):
        return type(value), value
    if depth == 0 or isinstance(value, Tensor | nn.Module):
        return type(value)
    if isinstance(value, list | tuple):
        return tuple(_frozen(item, depth - 1) for item in value)
    if isinstance(value, Mapping):
        return tuple((key, _frozen(item, depth - 1)) for key, item in value.items())
    return type(value), _frozen(getattr(value, "__dict__", None), depth - 1)
