"""`MLPDecoder`'s squared error and its gradients, against the plain and the folded form in PyTorch."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.bench.suites.plain import with_torch_linears
from statm_kernels.diagnostics.bench.suites.training_step import loss_and_grads
from statm_kernels.layers.mlp_decoder import MLPDecoder
from statm_kernels.ops.mlp_mixture.reference import mlp_mixture_reference

Form = Callable[[MLPDecoder, Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    """A case. The defaults are SlotContrast's for MOVi-C."""

    batch: int  # of frames
    method: str = "squared_error"  # or "forward", followed by a loss in PyTorch
    slots: int = 11
    dim: int = 64
    positions: int = 576
    channels: int = 384
    hidden: int = 1024  # the width of each of three layers
    dtype: str = "float32"


def _forward(decoder: MLPDecoder, slots: Tensor, target: Tensor) -> Tensor:
    _, features = decoder(slots)
    return (features - target).square().sum()


def _squared_error(decoder: MLPDecoder, slots: Tensor, target: Tensor) -> Tensor:
    total, _ = decoder.squared_error(slots, target)
    return total


def plain(decoder: MLPDecoder, slots: Tensor, target: Tensor) -> Tensor:
    """As published code has it, with every layer applied to every pair of a slot and a position."""
    _, features = mlp_mixture_reference(slots, decoder.position, list(decoder.layers))
    return (features - target).square().sum()


def folded(decoder: MLPDecoder, slots: Tensor, target: Tensor) -> Tensor:
    """The same, with the first layer split and the slots mixed before the last."""
    first, *hidden, last = cast(list[nn.Linear], list(decoder.layers))
    sums = first(decoder.position)[:, None] + functional.linear(slots, first.weight)[:, None]
    x = sums.relu().flatten(0, 2)
    for layer in hidden:
        x = layer(x).relu_()
    x = x.unflatten(0, sums.shape[:3])  # [frames, patches, slots, hidden]
    masks = (x @ last.weight[-1]).softmax(dim=2)
    features = functional.linear((masks[:, :, None] @ x).squeeze(2), last.weight[:-1], last.bias[:-1])
    return (features - target).square().sum()


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size."""
    clips = Workload(batch=32 if device.type == "cuda" else 2)
    shapes = {
        "toy": [Workload(batch=2, slots=3, dim=8, positions=6, channels=4, hidden=16)],
        "quick": [Workload(batch=8 if device.type == "cuda" else 1, positions=256)],
        "short": [clips],
        "full": [clips, clips._replace(method="forward")],
    }[size]
    return [shape._replace(dtype=dtype)._asdict() for shape, dtype in product(shapes, dtypes_for(device, size))]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The decoder and the two plain forms, on the same weights. A half-precision case runs under autocast."""
    torch.manual_seed(0)
    workload = Workload(**case)
    decoder = MLPDecoder(workload.dim, workload.positions, workload.channels, [workload.hidden] * 3).to(device)
    slots = torch.randn(workload.batch, workload.slots, workload.dim, device=device)
    target = torch.randn(workload.batch, workload.positions, workload.channels, device=device)

    rivals: dict[str, Form] = {"plain": plain, "folded": folded}
    if compiled:
        for name, form in list(rivals.items()):
            rivals[f"compiled {name}"] = torch.compile(form, fullgraph=True, dynamic=False)
    ours = _forward if workload.method == "forward" else _squared_error
    losses = {"ours": partial(ours, decoder, slots, target)}
    on_torch = with_torch_linears(decoder)
    losses |= {name: partial(form, on_torch, slots, target) for name, form in rivals.items()}
    calls = {name: partial(loss_and_grads, decoder, loss, workload.dtype) for name, loss in losses.items()}
    return Contest({**calls}, necessary_bytes=sum(x.nbytes for x in (slots, target, *decoder.parameters())))


SUITE = Suite(
    cases,
    contest,
    groups=("dtype", "method"),
    sizes={"batch": "batch", "slots": "slots", "dim": "dim", "positions": "positions", "hidden": "hidden"},
)
