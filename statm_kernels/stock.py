"""Whether a layer may be replaced by a read of its weights."""

from typing import Any

from torch.nn.modules import module as every_module


def is_stock(layer: Any, kind: Any) -> bool:
    """False for an adapter, a parametrization, or a pruned or hooked layer: these have to be called."""
    if "forward" in layer.__dict__ or kind is not type(layer):
        return False
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )
