"""Copying published arrays into their places in a module: all of them, or none."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from statm_models.storage.place import Place
from statm_models.storage.state_dicts import expect_names, first_few

Array = Tensor | np.ndarray


@torch.no_grad()
def copy_arrays(module: nn.Module, layout: Mapping[str, Place], arrays: Mapping[str, Array]) -> None:
    """Copy each array to the place that `layout` has under its name. Nothing is written until all are checked."""
    weights = {name: place.tensor for name, place in layout.items() if not place.fixed}
    _expect_writable(module, weights)
    expect_names(module, missing=weights.keys() - arrays.keys(), unexpected=arrays.keys() - layout.keys())
    copies = []
    for name, array in arrays.items():
        place = layout[name]
        target = place.view(place.tensor)
        if place.fixed:
            _expect_constant(name, array, target, place)
        else:
            copies.append((target, place.convert(_converted(name, array, target))))
    for target, source in copies:
        target.copy_(source)


def _expect_writable(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """A pruned or parametrized layer computes its weight, so what is copied into that would be lost."""
    stored = {*module.parameters(), *module.buffers()}
    if computed := [name for name, tensor in tensors.items() if tensor not in stored]:
        raise ValueError(
            f"{first_few(computed)}: the layer is pruned or parametrized; load the weights before doing that"
        )
    if any(tensor.is_meta for tensor in stored):
        raise ValueError("the model is on the meta device; call to_empty before loading its weights")


def _expect_constant(name: str, array: Array, ours: Tensor, place: Place) -> None:
    """To within the rounding of the coarser of the two, or of float32."""
    theirs = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array))
    if theirs.dtype == torch.bool:
        theirs = theirs.float()
    source = _converted(name, theirs, ours)
    rounding = 8 * max(torch.finfo(dtype).eps for dtype in (theirs.dtype, ours.dtype, torch.float32))
    if not torch.allclose(source, ours, rtol=0, atol=rounding + place.tolerance):
        raise ValueError(f"{name} {place.mismatch}")


def _converted(name: str, array: Array, target: Tensor) -> Tensor:
    """A checked copy with the target's dtype and device."""
    if not isinstance(array, Tensor):
        array = np.asarray(array)
        if array.dtype.kind == "f":
            torch_can_share = array.dtype == np.float32 and array.flags.carray
            array = torch.from_numpy(array if torch_can_share else array.astype(np.float64))
    if not isinstance(array, Tensor) or not array.is_floating_point():
        raise TypeError(f"{name} must hold floating-point numbers, got {array.dtype}")
    if array.shape != target.shape:
        raise ValueError(f"{name} must have shape {list(target.shape)}, got {list(array.shape)}")
    source = array.to(target, copy=True)
    if not source.isfinite().all():
        raise ValueError(f"{name} has values that are not finite in {target.dtype}")
    return source
