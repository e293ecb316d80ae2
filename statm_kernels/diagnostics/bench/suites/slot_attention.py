"""The `SlotAttention` layer, forward with backward, against its folded form in PyTorch, with the usual form beside."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.bench.suites.plain import with_torch_linears
from statm_kernels.diagnostics.rivals import with_backward
from statm_kernels.layers.slot_attention import SlotAttention

BATCHES = (1, 32, 256)
SLOTS = (7, 11, 24)
FEATURES = ((256, 64), (1369, 64), (4096, 32), (4096, 192))  # positions and width

Form = Callable[[SlotAttention, Tensor, Tensor], tuple[Tensor]]


class Workload(NamedTuple):
    """A case: slots [batch, slots, dim] attend to features [batch, positions, width]."""

    batch: int
    slots: int
    positions: int
    width: int
    dim: int = 128
    dtype: str = "float32"


def _weighted_means(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    attention = (queries @ keys.mT).softmax(1)
    return attention @ values / (attention.sum(2, keepdim=True) + 1e-8)


def _ours(layer: SlotAttention, slots: Tensor, features: Tensor) -> tuple[Tensor]:
    return (layer(slots, features),)


def usual(layer: SlotAttention, slots: Tensor, features: Tensor) -> tuple[Tensor]:
    """One iteration as published code has it, with every position projected to a key and a value."""
    features = layer.feature_norm(features)
    queries = layer.query(layer.slot_norm(slots)) * layer.scale
    updates = _weighted_means(queries, layer.key(features), layer.value(features))
    return (layer.gru(updates, slots),)


def folded(layer: SlotAttention, slots: Tensor, features: Tensor) -> tuple[Tensor]:
    """The same, with the key and value projections applied to the few slots instead."""
    features = layer.feature_norm(features)
    queries = layer.query(layer.slot_norm(slots)) * layer.scale
    updates = layer.value(_weighted_means(queries @ layer.key.weight, features, features))
    return (layer.gru(updates, slots),)


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size. Each batch meets each shape of features, and the slot counts take turns."""
    dtypes = dtypes_for(device, size)
    if size == "toy":
        return [Workload(batch=2, slots=3, positions=20, width=8, dtype=dtypes[-1])._asdict()]
    if size == "quick":
        return [Workload(batch=32, slots=11, positions=1024, width=64, dtype=dtypes[-1])._asdict()]
    shapes = [
        Workload(batch, SLOTS[(b + f) % len(SLOTS)], positions, width)
        for b, batch in enumerate(BATCHES)
        for f, (positions, width) in enumerate(FEATURES)
    ]
    if size == "short":
        shapes = [shape for shape in shapes if shape.batch == 32]
    return [shape._replace(dtype=dtype)._asdict() for shape, dtype in product(shapes, dtypes)]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The layer and the two plain forms, on the same weights."""
    torch.manual_seed(0)
    workload = Workload(**case)
    dtype = getattr(torch, workload.dtype)
    layer = SlotAttention(workload.dim, workload.width).to(device, dtype)
    random_leaf = partial(torch.randn, dtype=dtype, device=device, requires_grad=True)
    slots = random_leaf(workload.batch, workload.slots, workload.dim)
    features = random_leaf(workload.batch, workload.positions, workload.width)
    forms: dict[str, Form] = {"ours": _ours, "folded": folded, "usual": usual}
    if compiled:
        for name in ("folded", "usual"):
            forms[f"compiled {name}"] = torch.compile(forms[name], fullgraph=True, dynamic=False)
    leaves = [slots, features, *layer.parameters()]
    plain = with_torch_linears(layer)
    calls = {
        name: with_backward(partial(form, layer if name == "ours" else plain, slots, features), leaves)
        for name, form in forms.items()
    }

    attention_flops = 12 * workload.slots * features.numel()
    linear_flops = 6 * sum(x.numel() for x in layer.parameters()) * workload.batch * workload.slots
    return Contest(
        calls,
        necessary_bytes=3 * features.nbytes,
        flops=attention_flops + linear_flops,
        shown="usual",
    )


SUITE = Suite(
    cases,
    contest,
    groups=("dtype", "batch"),
    sizes={"batch": "batch", "slots": "slots", "dim": "dim", "positions": "positions", "feature_dim": "width"},
)
