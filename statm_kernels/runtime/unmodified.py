"""Whether a layer may be replaced by a read of its weights. Where that cannot be proved, the answer is no."""

from collections.abc import Container

from torch import nn

from statm_kernels.runtime.compat import has_forward_hooks, may_have_hooks, own_parameters


def is_unmodified(layer: nn.Module, kind: type) -> bool:
    """Whether calling `layer` runs `kind.forward` and nothing else.

    False for an adapter, a parametrization, or a pruned or hooked layer: these have to be called.
    """
    return type(layer) is kind and "forward" not in layer.__dict__ and not may_have_hooks(layer)


def is_unmodified_with_bias(layer: nn.Module, kind: type) -> bool:
    """`is_unmodified`, with a weight and a bias that are its own parameters."""
    parameters = own_parameters(layer) if is_unmodified(layer, kind) else {}
    return parameters.get("weight") is not None and parameters.get("bias") is not None


def all_unmodified(model: nn.Module, kinds: Container[type]) -> bool:
    """Whether `model` and all inside it are unmodified layers of these `kinds`, so its parameters decide it."""
    return all(
        type(layer) in kinds and is_unmodified(layer, type(layer)) and not _has_computed_weights(layer)
        for layer in model.modules()
    )


def only_hooks_differ(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `layer` may have hooks around `kind.forward`, so that its other methods have to go through a call.

    A `forward` of the user's own may itself call those methods, which therefore never call it.
    """
    return may_have_hooks(layer) and _has_forward_of(layer, kind)


def expect_readable(layer: nn.Module, *kinds: type[nn.Module]) -> None:
    """Raise unless a copy of the weights of `layer`, in one of `kinds`, computes what it does."""
    if not any(_has_forward_of(layer, kind) for kind in kinds) or has_forward_hooks(layer):
        raise ValueError(
            f"the weights of this {type(layer).__name__} do not say all that it computes, so they cannot be copied; "
            "merge its adapters, and remove its pruning and hooks first"
        )


def expect_writable(layer: nn.Module, *kinds: type[nn.Module]) -> None:
    """Raise unless `layer` computes with what is written into its `weight` and `bias`."""
    if type(layer) not in kinds or _has_computed_weights(layer):
        raise ValueError(
            f"this {type(layer).__name__} is adapted, pruned or parametrized, so it would not use weights copied "
            "into it; load them first, and edit it afterwards"
        )


def _has_computed_weights(layer: nn.Module) -> bool:
    """Whether its weight or bias is no parameter, but a tensor that a pruning hook or a hypernetwork has set."""
    return layer.__dict__.get("weight") is not None or layer.__dict__.get("bias") is not None


def _has_forward_of(layer: nn.Module, kind: type[nn.Module]) -> bool:
    return type(layer).forward is kind.forward and "forward" not in layer.__dict__
