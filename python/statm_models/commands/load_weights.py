"""`load_weights`: published arrays into a model that exists. It needs only torch."""

from collections.abc import Mapping

import torch
from torch import nn

from statm_models.registry import published_weights_of
from statm_models.storage.place import Place
from statm_models.storage.published_arrays import Array, copy_arrays
from statm_models.storage.state_dicts import without_wrapper_prefix


def published_layout(module: nn.Module) -> dict[str, Place]:
    """By its published name, where each array lives in `module`."""
    return dict(published_weights_of(module).layout(module))


@torch.no_grad()
def load_weights(module: nn.Module, arrays: Mapping[str, Array]) -> None:
    """Copy published weights into a model, a `STATM` block or a `SlotAttention` layer: all of them, or none.

    Args:
        arrays: NumPy arrays or tensors, by the names of the published code. Those of SAVi and of the layers are Flax
            paths, such as "MLP_0/dense_mlp_0/kernel"; the others are the keys of the published class's state dict.
            Constants, such as position grids and causal masks, may be left out, and are otherwise compared with ours.
    """
    published = published_weights_of(module)
    layout = published.layout(module)
    arrays = {without_wrapper_prefix(str(name)): array for name, array in arrays.items()}
    copy_arrays(module, layout, published.normalized(arrays))
