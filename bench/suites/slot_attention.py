"""The `SlotAttention` layer, forward with backward, against its folded form in PyTorch, with the usual form beside."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from bench.suite import Case, Contest, Size, Suite
from statm_kernels import SlotAttention
from statm_kernels.diagnostics.rivals import with_backward

BATCHES, SLOTS, FEATURES = (1, 32, 256), (7, 11, 24), ((256, 64), (1369, 64), (4096, 32), (4096, 192))


def _means(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    shares = (queries @ keys.mT).softmax(1)
    return shares @ values / (shares.sum(2, keepdim=True) + 1e-8)


def usual(layer: SlotAttention, slots: Tensor, features: Tensor) -> tuple[Tensor]:
    features, queries = layer.feature_norm(features), layer.query(layer.slot_norm(slots)) * layer.scale
    return (layer.gru(_means(queries, layer.key(features), layer.value(features)), slots),)


def folded(layer: SlotAttention, slots: Tensor, features: Tensor) -> tuple[Tensor]:
    features, queries = layer.feature_norm(features), layer.query(layer.slot_norm(slots)) * layer.scale
    return (layer.gru(layer.value(_means(queries @ layer.key.weight, features, features)), slots),)


def cases(device: torch.device, size: Size) -> list[Case]:
    dtypes = ("float32", "bfloat16") if device.type == "cuda" else ("float32",)
    shapes = [(BATCHES[b], SLOTS[(b + f) % 3], *FEATURES[f]) for b, f in product(range(3), range(4))]
    calls = {
        "toy": [((2, 3, 20, 8), "float32")],
        "short": product(shapes[4:8], dtypes[-1:]),
        "full": product(shapes, dtypes),
    }[size]
    return [
        dict(zip(("batch", "slots", "positions", "width", "dtype"), (*shape, dtype), strict=True))
        for shape, dtype in calls
    ]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    dtype = getattr(torch, case["dtype"])
    layer = SlotAttention(128, case["width"]).to(device, dtype)
    shapes = ((case["batch"], case["slots"], 128), (case["batch"], case["positions"], case["width"]))
    slots, features = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
    forms: dict[str, Callable] = {"ours": lambda layer, *inputs: (layer(*inputs),), "folded": folded, "usual": usual}
    if compiled:
        forms |= {
            f"compiled {form.__name__}": torch.compile(form, fullgraph=True, dynamic=False) for form in (folded, usual)
        }
    leaves = [slots, features, *layer.parameters()]
    calls = {name: with_backward(partial(form, layer, slots, features), leaves) for name, form in forms.items()}
    flops = (
        12 * case["slots"] * features.numel() + 6 * sum(x.numel() for x in layer.parameters()) * slots.shape[:2].numel()
    )
    return Contest(calls, 3 * features.nbytes, flops=flops, shown="usual", tracks_memory=True)


SUITE = Suite(cases, contest, groups=("dtype", "batch"))
