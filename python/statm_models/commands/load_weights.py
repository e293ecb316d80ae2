"""Strict loading of named arrays."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from statm_models.commands import torch_layouts
from statm_models.families.aloe.model import Aloe
from statm_models.families.dynamics.model import Dynamics
from statm_models.families.extractor.model import Extractor
from statm_models.families.savi.flax_layout import canonical_path, flax_layout
from statm_models.families.steve.model import STEVE
from statm_models.families.stket.model import STKET
from statm_models.families.stket.published_weights import stket_layout, unpacked
from statm_models.storage.place import Place

_LAYOUTS: dict[type, Callable] = {
    STKET: stket_layout,
    STEVE: torch_layouts.steve_layout,
    Extractor: torch_layouts.extractor_layout,
    Dynamics: torch_layouts.dynamics_layout,
    Aloe: torch_layouts.aloe_layout,
}


def published_layout(module: nn.Module) -> dict[str, Place]:
    return dict(next((layout for kind, layout in _LAYOUTS.items() if isinstance(module, kind)), flax_layout)(module))


def unwrapped(name: str) -> str:
    """Without the prefixes that `DataParallel` and `torch.compile` add to a state dict's keys."""
    return re.sub(r"^((module|_orig_mod)\.)+", "", name)


@torch.no_grad()
def load_weights(module: nn.Module, arrays: Mapping[str, Any]) -> None:
    """Copy published weights into a model, a `STATM` block or a `SlotAttention` layer: all of them, or none.

    Args:
        arrays: NumPy arrays or tensors, by the names of the published code. Those of SAVi and of the layers are Flax
            paths, such as "MLP_0/dense_mlp_0/kernel"; the others are the keys of the published class's state dict.
            Constants, such as position grids and causal masks, may be left out, and are otherwise compared with ours.
    """
    layout = published_layout(module)
    weights = {name for name, place in layout.items() if not place.fixed}
    _expect_writable(module, {name: layout[name].tensor for name in weights})
    arrays = {canonical_path(unwrapped(str(name))): x for name, x in arrays.items()}
    if isinstance(module, STKET):
        arrays = unpacked(arrays)
    if isinstance(module, Extractor):
        arrays = {name: x for name, x in arrays.items() if not torch_layouts.is_unused(name)}
    expect_names(module, weights - arrays.keys(), arrays.keys() - layout.keys())
    copies = []
    for name, array in arrays.items():
        target = layout[name].view(layout[name].tensor)
        if name in weights:
            copies.append((target, layout[name].convert(_converted(name, array, target))))
        else:
            _expect_constant(name, array, target)
    for target, source in copies:
        target.copy_(source)


def _expect_writable(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """A pruned or parametrized layer computes its weight, so what is copied into that would be lost."""
    stored = {*module.parameters(), *module.buffers()}
    if computed := [name for name, x in tensors.items() if x not in stored]:
        raise ValueError(f"{_some(computed)}: the layer is pruned or parametrized; load the weights before doing that")
    if any(x.is_meta for x in stored):
        raise ValueError("the model is on the meta device; call to_empty before loading its weights")


def _expect_constant(name: str, array: Tensor | np.ndarray, ours: Tensor) -> None:
    """To within the rounding of the coarser of the two, or of float32."""
    theirs = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
    theirs = theirs.float() if theirs.dtype == torch.bool else theirs
    source = _converted(name, theirs, ours)
    tolerance = 8 * max(torch.finfo(dtype).eps for dtype in (theirs.dtype, ours.dtype, torch.float32))
    if name.endswith("enc_t_pe"):  # its angles were computed in float32, and their error grows with the age
        tolerance += ours.shape[1] * torch.finfo(torch.float32).eps
    if not torch.allclose(source, ours, rtol=0, atol=tolerance):
        raise ValueError(f"{name} is not the fixed grid, code or mask that this model computes")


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
