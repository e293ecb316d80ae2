"""Puts back what running a model disturbs."""

import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from statm_kernels.adapt.signature import BOOKKEEPING
from statm_kernels.layers.clip_state import Clip, ClipState, stream


@contextmanager
def random_streams_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """A context after which the generators of Python, NumPy, the CPU and these `devices` are as they were."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in set(devices):
            if device.type not in ("cpu", "meta"):
                generators = torch.get_device_module(device)
                stack.callback(generators.set_rng_state, generators.get_rng_state(device), device)
        yield


@contextmanager
def model_kept(model: nn.Module) -> Iterator[None]:
    """A context after which the gradients, buffers, modes and attributes of `model`, and all generators, are as before.

    Within it, the parameters start without gradients, and memories start empty.
    """
    parameters = list(model.parameters())
    with ExitStack() as stack:
        stack.enter_context(random_streams_kept(x.device for x in (*parameters, *model.buffers())))
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.grad = None
        for layer in model.modules():
            stack.enter_context(_layer_kept(layer))
            if any(isinstance(x, ClipState) and x.streamed for x in vars(layer).values()):
                stack.enter_context(stream(layer))
        yield


@contextmanager
def _layer_kept(layer: nn.Module) -> Iterator[None]:
    training = layer.training
    members = _members(layer)
    attributes = {name: value for name, value in vars(layer).items() if name not in BOOKKEEPING}
    buffers = {name: x for name, x in layer.named_buffers(recurse=False) if not is_lazy(x)}
    # Only `dir` lists what is registered as None.
    registered = set(dir(layer)) - set(dir(type(layer))) - vars(layer).keys()
    empty = {name for name in registered if getattr(layer, name, False) is None}
    tensors = [*buffers.values(), *(x for x in attributes.values() if type(x) is Tensor and not x.requires_grad)]
    values = [x.detach().clone() for x in tensors]
    containers = [(x, x.copy()) for x in _containers(attributes.values())]
    generators = [(x, x.get_state()) for x in attributes.values() if isinstance(x, torch.Generator)]
    clips = {name: x for name, x in attributes.items() if isinstance(x, Clip)}
    vars(layer).update({name: Clip(clip.within_call) for name, clip in clips.items()})
    try:
        yield
    finally:
        layer.training = training
        vars(layer).update(clips)
        for generator, state in generators:
            generator.set_state(state)
        for name, buffer in buffers.items():
            setattr(layer, name, buffer)
        for tensor, value in zip(tensors, values, strict=True):
            _restore(tensor, value)
        unset = [name for name, _ in layer.named_buffers(recurse=False, remove_duplicate=False) if name in empty]
        # A layer that built itself in its first call stays built, and DDP's attributes describe its reducer.
        has_grown = _members(layer) - set(unset) != members
        if not has_grown and not isinstance(layer, nn.parallel.DistributedDataParallel):
            for name in unset:
                setattr(layer, name, None)
            for name in vars(layer).keys() - attributes.keys() - BOOKKEEPING:
                del vars(layer)[name]
            vars(layer).update(attributes)
            for container, items in containers:
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(items)


def _containers(values: Iterable[object]) -> list[Any]:
    """The lists, dicts, sets and deques among `values`, and those inside them."""
    found: dict[int, Any] = {}
    pending: list[Any] = list(values)
    while pending:
        x = pending.pop()
        if type(x) in (list, deque, set, dict, defaultdict, OrderedDict) and id(x) not in found:
            found[id(x)] = x
            pending += x.values() if isinstance(x, dict) else x
    return list(found.values())


def _restore(buffer: Tensor, value: Tensor) -> None:
    """Through `data`, so that a graph which saved the buffer before the run stays usable."""
    if buffer.shape != value.shape:
        buffer.data = value
    elif buffer.layout == torch.strided and not buffer.is_meta and not torch.equal(buffer, value):
        buffer.data.copy_(value)  # only if it changed, since an expanded buffer takes no write


def _members(layer: nn.Module) -> set[str]:
    """The names of its own submodules, parameters and buffers that exist so far."""
    tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return {name for name, _ in layer.named_children()} | {name for name, x in tensors if not is_lazy(x)}
