"""A copy of a model for inference, in which each projection's two affine maps are multiplied into one.

The copy shares no tensor with the model and lacks the two maps, so no edit can leave a folded weight out of date.
"""

import copy
from typing import TypeVar

import torch
from torch import nn

from statm_kernels.toolkit import autocast_disabled, float32_math, is_unmodified
from statm_models.families.stket.layers import Layer, Stack
from statm_models.families.stket.projections import FoldedProjection, Projection

Model = TypeVar("Model", bound=nn.Module)


def folded(model: Model) -> Model:
    """See `STKET.folded`."""
    if (name := _first_modified(model)) is not None:
        raise ValueError(
            f"{name or 'the model'} is hooked, pruned, parametrized, replaced or folded already, "
            "so the model cannot be folded; call it as it is"
        )
    with torch.no_grad(), autocast_disabled(), float32_math(tf32=False):
        stacks = {id(stack): _folded_stack(stack) for stack in model.modules() if isinstance(stack, Stack)}
    # With this memo, deepcopy puts each folded stack in the place of its original.
    return copy.deepcopy(model, memo=stacks).eval().requires_grad_(False)


def folded_if_unmodified(model: Model) -> Model:
    """What the commands run: the folded copy if that is the same model, and otherwise the model itself."""
    return folded(model) if _first_modified(model) is None else model


def _first_modified(model: nn.Module) -> str | None:
    """The name of a module that a folded copy would not run as the model does."""
    for name, module in model.named_modules():
        # A hook may record into, or look up, objects that a copy would not share.
        if not is_unmodified(module, type(module)):
            return name
        if isinstance(module, Stack):
            if type(module) is not Stack:
                return name
            for number, layer in enumerate(module.layers):
                if type(layer) is not Layer:
                    return f"{name}.layers.{number}"
                for role in ("query", "key", "value"):
                    if type(getattr(layer, role)) is not Projection:
                        return f"{name}.layers.{number}.{role}"
    return None


def _folded_stack(stack: Stack) -> Stack:
    """Each stack is copied alone, as a layer that two stacks share meets other position codes in each."""
    projections = (module for module in stack.modules() if isinstance(module, Projection))
    result = copy.deepcopy(stack, memo={id(each): FoldedProjection(each, stack.codes) for each in projections})
    result.codes = None
    return result
