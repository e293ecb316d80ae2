"""`add_memory`: gives the predictor of a trained model a memory of earlier frames, in place."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from statm_kernels.adapt.memory_branch import WEIGHT_NAMES, MemoryBranch, initial_weights
from statm_kernels.layers.clip_state import expect_methods
from statm_kernels.layers.stateful_predictor import StatefulPredictor
from statm_kernels.layers.statm import STATM
from statm_kernels.runtime import compat
from statm_kernels.runtime.checks import expect_positive

_DEFAULT_HEADS = 4


def add_memory(
    model: nn.Module,
    path: str,
    capacity: int | None = 6,
    *,
    methods: Sequence[str] = (),
    dim: int | None = None,
    heads: int | None = None,
    output: int | str | None = None,
) -> nn.Module:
    """Let each slot attend to its own past, and add the result to what the model's predictor returns.

    The new branch starts at zero, so the model computes what it did until it is trained further. Each call of the
    model is a new clip, except within `stream(model)`. Call this before you build an optimizer or wrap the model in
    DistributedDataParallel. A second call keeps the branch, and sets `capacity` and more `methods`.

    Args:
        model: the module whose `forward` loops over a clip's frames.
        path: the predictor's name in `model.named_modules()`. It is called once a frame, with slots, [B, N, D], first.
        capacity: the frames remembered, the current one included; None keeps all.
        methods: the names of the model's other methods that run a clip, such as "encode".
        dim: the slot size D; by default it is read from the predictor's layers.
        heads: of the attention; 4 by default, or fewer if that does not divide `dim`.
        output: the index or key of the prediction, if the predictor returns several tensors of the slots' shape. By
            default it is the first item of a tuple.

    Returns:
        The predictor, which is the same module with four more parameters, named `memory_*`.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise TypeError(f"call add_memory before {type(model).__name__}, which would not train the new parameters")
    model = compat.uncompiled_module(model) or model
    predictor = _find_predictor(model, path)
    expect_methods(model, methods)
    if capacity is not None:
        expect_positive(capacity=capacity)

    branch = vars(predictor).get("memory_branch")
    if isinstance(branch, MemoryBranch):
        if dim not in (None, branch.dim) or heads not in (None, branch.heads):
            raise ValueError(f"{path!r} already has a memory, with dim={branch.dim} and heads={branch.heads}")
        branch.capacity = capacity
        branch.output = branch.output if output is None else output
    else:
        dim = _slot_size(model, predictor, path) if dim is None else dim
        expect_positive(dim=dim)
        heads = math.gcd(dim, _DEFAULT_HEADS) if heads is None else heads
        expect_positive(heads=heads)
        if dim % heads:
            raise ValueError(f"heads ({heads}) must divide dim ({dim})")
        if taken := [name for name in (*WEIGHT_NAMES, "memory_branch", "memory_clips") if hasattr(predictor, name)]:
            raise ValueError(f"{path!r} already has an attribute {taken[0]!r}, a name that add_memory needs")
        branch = MemoryBranch(predictor, dim, heads, capacity, output)
        _accept_old_checkpoints(model, predictor, dim)
        branch.install(like=_first_weight(predictor, model))
    branch.clips.attach(model, methods)
    return predictor


def _find_predictor(model: nn.Module, path: str) -> nn.Module:
    if not isinstance(path, str):
        raise TypeError(f"path must be the predictor's name in model.named_modules(), got {type(path).__name__}")
    try:
        predictor = model.get_submodule(path)
    except AttributeError as error:
        last = path.rpartition(".")[2]
        similar = [name for name, _ in model.named_modules() if name.rpartition(".")[2] in (last, "predictor")]
        hint = f"did you mean {similar[0]!r}?" if similar else "if the model has no predictor, give it an nn.Identity"
        raise ValueError(f"the model has no module {path!r} ({error}); {hint}") from None
    predictor = compat.uncompiled_module(predictor) or predictor
    if isinstance(predictor, STATM | StatefulPredictor):
        raise ValueError(f"{path!r} is a {type(predictor).__name__}, which already has a memory")
    if type(predictor).forward is nn.Module.forward and "forward" not in vars(predictor):
        raise ValueError(f"{path!r} is a {type(predictor).__name__}, which is never called; name a module in it")
    return predictor


def _slot_size(model: nn.Module, predictor: nn.Module, path: str) -> int:
    """What the predictor's first layer takes and its last one gives. Without layers, the size of the model's GRU."""
    widths = [pair for layer in predictor.modules() if (pair := _input_and_output_width(layer))]
    if widths:
        sizes = {widths[0][0], widths[-1][1]}
    else:
        sizes = {layer.hidden_size for layer in model.modules() if isinstance(layer, nn.GRUCell)}
    if len(sizes) != 1:
        raise ValueError(f"the layers of {path!r} do not show the size of a slot; pass it to add_memory as dim")
    return sizes.pop()


def _input_and_output_width(layer: nn.Module) -> tuple[int, int] | None:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        return layer.normalized_shape[-1], layer.normalized_shape[-1]
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return layer.input_size, layer.hidden_size
    return None


def _first_weight(*modules: nn.Module) -> Tensor:
    """A tensor with the dtype and device that new weights should have."""
    weights = (x for module in modules for x in module.parameters() if x.is_floating_point())
    return next(weights, torch.empty(0))


def _accept_old_checkpoints(model: nn.Module, predictor: nn.Module, dim: int) -> None:
    """Make a state dict from before `add_memory` load strictly, and set the branch back to zero.

    The hook goes on the nearest module that has weights, whose presence tells a checkpoint from a partial one.
    """
    path = next(name for name, module in model.named_modules() if module is predictor)
    names = path.split(".") if path else []
    depth = len(names)
    while depth and not list(model.get_submodule(".".join(names[:depth])).parameters()):
        depth -= 1
    owner = model.get_submodule(".".join(names[:depth]))
    below_owner = "".join(f"{name}." for name in names[depth:])
    owner.register_load_state_dict_pre_hook(partial(_fill_in_branch, below_owner, dim))


def _fill_in_branch(
    below_owner: str, dim: int, owner: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    branch_prefix = prefix + below_owner
    if any(branch_prefix + name in state_dict for name in WEIGHT_NAMES):
        return
    # Loading only some weights, with strict=False, must not erase a trained branch.
    old_names = [name for name, _ in owner.named_parameters() if name.rpartition(".")[2] not in WEIGHT_NAMES]
    if not all(prefix + name in state_dict for name in old_names):
        return
    like = next((state_dict[prefix + name] for name in old_names), torch.empty(0))
    for name, weight in initial_weights(dim, like).items():
        state_dict[branch_prefix + name] = weight
