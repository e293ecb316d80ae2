"""A 42-step rollout of the STATM dynamics model against SlotFormer's, both at CLEVRER's sizes."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.suite import Case, Contest, Size, Suite
from statm_kernels.layers.statm_dynamics import age_codes
from statm_models import create

BURN_IN, STEPS = 6, 42


def cases(device: torch.device, size: Size) -> list[Case]:
    dtypes = ("float32", "bfloat16") if device.type == "cuda" else ("float32",)
    chosen = {
        "toy": [(1, 2, 2, "float32")],
        "short": [(64, 7, STEPS, dtypes[-1])],
        "full": product((1, 64), (7, 24), [STEPS], dtypes),
    }[size]
    return [dict(zip(("batch", "slots", "steps", "dtype"), case, strict=True)) for case in chosen]


def lean_step(model: Any, past: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """SlotFormer with frames embedded once, and its last layer run for the newest frame alone."""
    x, layers, newest = (past + codes).flatten(1, 2), model.transformer_encoder.layers, past.shape[2]
    for layer in layers:
        attention, normed, dim = layer.self_attn, layer.norm1(x), x.shape[2]
        if layer is layers[-1]:
            x, asked = x[:, -newest:], normed[:, -newest:]
            q = functional.linear(asked, attention.in_proj_weight[:dim], attention.in_proj_bias[:dim])
            k, v = functional.linear(normed, attention.in_proj_weight[dim:], attention.in_proj_bias[dim:]).chunk(2, 2)
        else:
            q, k, v = functional.linear(normed, attention.in_proj_weight, attention.in_proj_bias).chunk(3, 2)
        q, k, v = (each.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for each in (q, k, v))
        x = x + attention.out_proj(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x + layer.linear2(layer.linear1(layer.norm2(x)).relu_())
    slots = model.out_proj(x)
    return slots, torch.cat([past[:, 1:], model.in_proj(slots)[:, None]], dim=1)


def lean_rollout(step: Callable, model: Any, clip: Tensor, steps: int) -> Tensor:
    past, future = model.in_proj(clip), []
    codes = age_codes(BURN_IN, past.shape[3], past).flip(0)[:, None]
    for _ in range(steps):
        slots, past = step(model, past, codes)
        future.append(slots)
    return torch.stack(future, dim=1)


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    dtype, steps = getattr(torch, case["dtype"]), case["steps"]
    ours, theirs = (
        create(name, size=None).predictor.to(device, dtype).eval() for name in ("statm_dynamics", "slotformer")
    )
    clip = torch.randn(case["batch"], BURN_IN, case["slots"], 128, dtype=dtype, device=device)
    forms: dict[str, Callable] = {
        "ours": ours.rollout,
        "stock": theirs.rollout,
        "lean": partial(lean_rollout, lean_step, theirs),
    }
    if compiled:  # frozen, so that the compiler may pack the weights
        step = torch.compile(lean_step, fullgraph=True, dynamic=False)
        forms["compiled lean"] = torch._inductor.config.patch(freezing=True)(partial(lean_rollout, step, theirs))
    calls = {name: torch.no_grad()(partial(form, clip, steps)) for name, form in forms.items()}
    weights = sum(x.numel() for x in ours.parameters())
    return Contest(calls, steps * weights * dtype.itemsize, flops=2 * weights * clip[:, 0, :, 0].numel() * steps)  # type: ignore[arg-type]


SUITE = Suite(cases, contest, groups=("dtype", "batch"))
