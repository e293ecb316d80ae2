"""Training steps of modules that have no rival written out. Theirs is the reference backend, eager and compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.suite import Contest
from statm_kernels import STATM, BroadcastDecoder, TimeSpaceAttention, use_backend
from statm_kernels.diagnostics.timing import Call
from statm_models import create
from statm_models.families.aloe.model import Sequences

# The module; its loss, from the module and the inputs; and those inputs.
Step = tuple[nn.Module, Callable[..., Tensor], list[Tensor]]


def _looped(layer: nn.Module, clip: Tensor) -> Tensor:
    memory, outputs = None, []
    for slots in clip.unbind(1):
        out, memory = layer(slots, memory)
        outputs.append(out)
    return torch.stack(outputs).square().sum()


def block(**variant: Any) -> Step:
    return STATM(capacity=3, **variant), _looped, [torch.randn(20, 3, 13, 128)]


def attention() -> Step:
    return TimeSpaceAttention(120, 5, capacity=3), _looped, [torch.randn(20, 3, 13, 120)]


def decoder(size: int, hidden: int) -> Step:
    inputs = [torch.randn(3, 9, 80), torch.rand(3, 3, size, size)]
    return BroadcastDecoder(80, size, hidden=hidden), lambda layer, *given: layer.squared_error(*given)[0], inputs


def _summed_losses(model: Any, *inputs: Any) -> Tensor:
    return torch.stack(list(model.losses(*inputs).values())).sum()


def extractor() -> Step:
    return create("statm_savi_clevrer"), _summed_losses, [torch.rand(2, 2, 3, 64, 64)]


def steve() -> Step:
    def loss(model: Any, video: Tensor) -> Tensor:
        return _summed_losses(model, video, 1.0)

    return create("statm_steve", size=64, decoder_blocks=2, dropout=0.0), loss, [torch.rand(2, 2, 3, 64, 64)]


def _stock_encoder(model: Any, x: Tensor, padding: Tensor) -> Tensor:
    return model.encoder(x, src_key_padding_mask=padding)[:, 0].square().sum()


def aloe(dtype: str, device: torch.device, compiled: bool) -> Contest:
    """Its rival is `nn.TransformerEncoder` alone, on as many tokens."""
    torch.manual_seed(0)
    model, question = create("aloe", layers=3).to(device), torch.arange(12, device=device) // 2
    words = torch.randint(1, 50, (12, 32), device=device) * (
        torch.arange(32, device=device) < 10 + 2 * question[:, None]
    )
    given = Sequences(torch.randn(6, 25, 7, 128, device=device), words, question, question > 2)
    x, padding = model.positions.detach().repeat(12, 1, 1).normal_(), nn.functional.pad(words == 0, (176, 0))
    forms = {
        "ours": partial(_summed_losses, model, given, question % 2),
        "stock": partial(_stock_encoder, model, x, padding),
    }
    if compiled:
        forms["compiled stock"] = partial(torch.compile(_stock_encoder, dynamic=False), model, x, padding)
    calls = {name: partial(_step, model, form, dtype) for name, form in forms.items()}
    return Contest(calls, x.nbytes, ungraphed=("ours",))  # type: ignore[arg-type]


def _step(module: nn.Module, loss: Callable[[], Tensor], dtype: str) -> tuple:
    leaves = list(module.parameters())
    with torch.autocast(leaves[0].device.type, torch.bfloat16, dtype == "bfloat16"):
        total = loss()
    return total, *torch.autograd.grad(total, leaves, materialize_grads=True)


def contest(build: Callable[[], Step], dtype: str, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    module, loss, inputs = build()
    given = [module.to(device), *(x.to(device) for x in inputs)]
    calls: dict[str, Call] = {"ours": partial(_step, module, partial(loss, *given), dtype)}
    for name, form in [("reference", loss), ("compiled reference", torch.compile(loss, dynamic=False))][: 1 + compiled]:
        calls[name] = use_backend("reference")(partial(_step, module, partial(form, *given), dtype))
    return Contest(calls, sum(x.nbytes for x in (*inputs, *module.parameters())), ungraphed=tuple(calls))
