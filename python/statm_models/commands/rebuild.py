"""Proves, before a model is saved, that its config and its weights are all there is to it.

`load` builds a model from the config and fills in the weights. So the same is done here, and every module is compared
with its twin. Whatever differs would be lost in the file.
"""

from dataclasses import asdict, is_dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from statm_kernels.toolkit import (
    has_forward_hooks,
    own_parameters,
    own_persistent_buffers,
    submodules,
    uncompiled_function,
    uncompiled_module,
)
from statm_models.backbone.frozen import Backbone
from statm_models.registry import family_of
from statm_models.util.validation import validated

# `load` gives float32, which holds every value of these.
_LOW_PRECISION = (torch.float16, torch.bfloat16)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return unwrapped(module.module)
    original = uncompiled_module(module)
    return module if original is None else unwrapped(original)


def rebuilt(model: nn.Module) -> nn.Module:
    """The model as its config builds it, on the CPU, with copies of `model`'s weights in their own dtypes.

    Raises:
        ValueError: naming the first part in which the two differ.
    """
    inner = unwrapped(model)
    config = getattr(inner, "config", None)
    family = family_of(config)
    with torch.random.fork_rng([]), torch.device("cpu"):
        twin = family.model(validated(family.config, asdict(config)))  # type: ignore[arg-type]
    _fill(twin, model, "model", {})
    return twin


def _fill(twin: nn.Module, wrapped: nn.Module, path: str, owners: dict[tuple[torch.device, int], str]) -> None:
    """Copy the weights of `wrapped` into `twin`, and raise where the two differ otherwise.

    `owners` holds the name of each tensor met so far, by its place in memory.
    """
    module = unwrapped(wrapped)
    if type(module) is not type(twin):
        raise ValueError(f"{path} is a {_class_name(module)}, and its config builds a {_class_name(twin)}")
    for each in (wrapped, module):
        if has_forward_hooks(each):
            raise ValueError(f"{path} has a forward hook, such as pruning adds, which a file cannot hold")
    _expect_same_attributes(twin, module, path)
    if isinstance(twin, Backbone):
        _expect_pretrained(twin, module, path)
        return

    parts = _parts(module)
    twin_parts = _parts(twin)
    if differing := parts.keys() ^ twin_parts.keys():
        name = min(differing)
        raise ValueError(f"{path}.{name} was {'added' if name in parts else 'removed'}")
    if isinstance(twin, nn.Sequential | nn.ModuleDict) and list(parts) != list(twin_parts):
        raise ValueError(f"{path} has its layers in another order than its config builds")
    for name, twin_part in twin_parts.items():
        part = parts[name]
        if isinstance(twin_part, nn.Module) and isinstance(part, nn.Module):
            _fill(twin_part, part, f"{path}.{name}", owners)
        elif isinstance(twin_part, Tensor) and type(part) in (Tensor, nn.Parameter) and isinstance(part, Tensor):
            _copy(twin_part, part, f"{path}.{name}", owners)
        else:
            raise ValueError(
                f"{path}.{name} is a {_class_name(part)}, and its config builds a {_class_name(twin_part)}"
            )


def _expect_pretrained(twin: Backbone, backbone: nn.Module, path: str) -> None:
    """A checkpoint only names its backbone, so any change to that would be lost."""
    for name, layer in backbone.named_modules(prefix=path):
        if has_forward_hooks(layer):
            raise ValueError(f"{name} has a forward hook, which a file cannot hold")
    vit = unwrapped(backbone.get_submodule("vit"))
    layers = [(name, type(layer)) for name, layer in vit.named_modules()]
    if layers != [(name, type(layer)) for name, layer in twin.vit.named_modules()]:
        raise ValueError(f"{path} has other layers than {twin.name}, and a checkpoint holds only that name")
    pretrained = twin.vit.state_dict()
    for name, weight in vit.state_dict().items():
        if name not in pretrained or not torch.equal(weight.cpu(), pretrained[name].to(weight.dtype)):
            raise ValueError(f"{path}.vit.{name} is not as in {twin.name}, and a checkpoint holds only that name")


def _parts(module: nn.Module) -> dict[str, nn.Module | Tensor]:
    """Its own layers and saved tensors. `named_children` would hide a layer that is there twice."""
    parts: dict[str, nn.Module | Tensor | None] = {
        **submodules(module),
        **own_parameters(module),
        **own_persistent_buffers(module),
    }
    return {name: part for name, part in parts.items() if part is not None}


def _expect_same_attributes(twin: nn.Module, module: nn.Module, path: str) -> None:
    for name, built in vars(twin).items():
        if name.startswith("_") or name == "training":
            continue
        value = getattr(module, name, None)
        if _plain(value) != _plain(built):
            raise ValueError(f"{path}.{name} is {value!r:.100}, and its config builds {built!r:.100}")
    for name, value in vars(module).items():
        shadows_class = name not in vars(twin) and hasattr(type(module), name)
        # `module.forward = torch.compile(module.forward)` changes no result.
        original = uncompiled_function(value)
        if shadows_class and getattr(original, "__func__", original) != getattr(type(module), name):
            raise ValueError(f"{path}.{name} was replaced")


def _plain(value: object) -> object:
    """A value in the form that a config has after a trip through JSON, where lists and tuples are one."""
    if is_dataclass(value):
        return _plain(list(vars(value).values()))
    if isinstance(value, Tensor):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _copy(twin: Tensor, tensor: Tensor, path: str, owners: dict[tuple[torch.device, int], str]) -> None:
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{path} holds no dense values: its device is {tensor.device} and its layout {tensor.layout}")
    if tensor.shape != twin.shape:
        raise ValueError(f"{path} has shape {list(tensor.shape)}, and its config builds {list(twin.shape)}")
    if tensor.dtype not in (twin.dtype, *_LOW_PRECISION):
        raise ValueError(f"{path} is {tensor.dtype} and would load as {twin.dtype}; convert the model with .float()")
    if tensor.numel() and (owner := owners.setdefault((tensor.device, tensor.data_ptr()), path)) != path:
        raise ValueError(f"{path} is tied to {owner}, and they would load as two")
    twin.data = tensor.detach().to("cpu", copy=True)


def _class_name(part: object) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"
