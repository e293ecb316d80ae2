"""Strict loading of named arrays."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from statm_models.aloe.model import Aloe
from statm_models.dynamics.model import Dynamics
from statm_models.extractor.model import Extractor
from statm_models.steve.model import STEVE
from statm_models.stket.model import STKET
from statm_models.weights import torch_layouts
from statm_models.weights.flax_layout import canonical_path, flax_layout
from statm_models.weights.place import Place
from statm_models.weights.stket_layout import stket_layout, unpacked

_LAYOUTS: dict[type, Callable] = {
    STKET: stket_layout,
    STEVE: torch_layouts.steve_layout,
    Extractor: torch_layouts.extractor_layout,
    Dynamics: torch_layouts.dynamics_layout,
    Aloe: torch_layouts.aloe_layout,
}


def published_layout(module: nn.Module) -> dict[str, Place]:
    return dict(next((layout for kind, layout in _LAYOUTS.items() if isinstance(module, kind)), flax_layout)(module))


@torch.no_grad()
def load_weights(module: nn.Module, arrays: Mapping[str, Any]) -> None:
    """Copy published weights into a model, a `STATM` block or a `SlotAttention` layer: all of them, or none.

    Args:
        arrays: NumPy arrays or tensors, by the names of the published code. Those of SAVi and of the layers are Flax
            paths, such as "MLP_0/dense_mlp_0/kernel"; their fixed `pos_embedding` grids may be left out.
    """
    layout = published_layout(module)
    arrays = unpacked(arrays) if isinstance(module, STKET) else {canonical_path(str(k)): x for k, x in arrays.items()}
    weights = {name for name, place in layout.items() if not place.fixed}
    expect_names(module, weights - arrays.keys(), arrays.keys() - layout.keys())
    copies = []
    for name, array in arrays.items():
        target = layout[name].view(layout[name].tensor)
        source = layout[name].convert(_converted(name, array, target))
        if name in weights:
            copies.append((target, source))
        elif not torch.allclose(source, target, rtol=0, atol=8 * max(torch.finfo(target.dtype).eps, 2**-23)):
            raise ValueError(f"{name} is not the fixed grid from -1 to 1 that this model uses")
    for target, source in copies:
        target.copy_(source)


def expect_names(module: nn.Module, missing: Collection[str], unexpected: Collection[str]) -> None:
    mismatches = {"missing": missing, "unexpected": unexpected}
    if missing or unexpected:
        found = "; ".join(f"{len(names)} {kind} ({_some(names)})" for kind, names in mismatches.items() if names)
        raise ValueError(f"the weights do not fit this {type(module).__name__}: {found}")


def _converted(name: str, array: Any, target: Tensor) -> Tensor:
    if not isinstance(array, Tensor):
        array = np.asarray(array)
        if array.dtype.kind == "f":
            array = torch.from_numpy(
                array if array.dtype == np.float32 and array.flags.carray else array.astype(np.float64)
            )
    if not isinstance(array, Tensor) or not array.is_floating_point():
        raise TypeError(f"{name} must hold floating-point numbers, got {array.dtype}")
    if "/ResNet_0/" in name and array.shape == (1, 1, 1, *target.shape):  # a group norm's, from Flax 0.3.5
        array = array.flatten()
    if array.shape != target.shape:
        raise ValueError(f"{name} must have shape {list(target.shape)}, got {list(array.shape)}")
    source = array.to(target, copy=True)
    if not source.isfinite().all():
        raise ValueError(f"{name} has values that are not finite in {target.dtype}")
    return source


def _some(names: Iterable[str]) -> str:
    ordered = sorted(map(str, names))
    return ", ".join(ordered[:3] + ["..."] * (len(ordered) > 3))
