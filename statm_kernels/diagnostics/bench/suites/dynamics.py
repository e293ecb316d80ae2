"""A 42-step rollout of the STATM dynamics model against SlotFormer's, both at CLEVRER's sizes."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.timing import Call
from statm_kernels.layers.statm_dynamics import STATMDynamics, age_codes
from statm_kernels.runtime import compat

BURN_IN = 6
STEPS = 42
SLOT_DIM = 128
CLEVRER = {"dim": 256, "heads": 8, "mlp_dim": 1024, "layers": 4}
TOY = {"dim": 16, "heads": 1, "mlp_dim": 16, "layers": 2}


class SlotFormer(nn.Module):
    """The rival (Wu et al., 2023): torch's transformer over all slots of the last `BURN_IN` frames."""

    def __init__(self, dim: int, heads: int, mlp_dim: int, layers: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(dim, heads, mlp_dim, batch_first=True, norm_first=True)
        self.in_proj = nn.Linear(SLOT_DIM, dim)
        self.transformer_encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
        self.out_proj = nn.Linear(dim, SLOT_DIM)

    def rollout(self, clip: Tensor, steps: int) -> Tensor:
        """Predict [B, steps, N, D] from a clip [B, BURN_IN, N, D], as the published code does."""
        codes = age_codes(BURN_IN, self.in_proj.out_features, clip).flip(0)[:, None]
        future = []
        for _ in range(steps):
            tokens = self.transformer_encoder((self.in_proj(clip) + codes).flatten(1, 2))
            future.append(self.out_proj(tokens[:, -clip.shape[2] :]))
            clip = torch.cat([clip[:, 1:], future[-1][:, None]], dim=1)
        return torch.stack(future, dim=1)


LeanStep = Callable[[SlotFormer, Tensor, Tensor], tuple[Tensor, Tensor]]


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size."""
    dtypes = dtypes_for(device, size)
    if size == "toy":
        return [{"batch": 1, "slots": 2, "steps": 2, "toy": True, "dtype": dtypes[-1]}]
    if size == "quick":
        return [{"batch": 4, "slots": 7, "steps": 12, "dtype": dtypes[-1]}]
    if size == "short":
        return [{"batch": 64, "slots": 7, "steps": STEPS, "dtype": dtype} for dtype in dtypes]
    return [
        {"batch": batch, "slots": slots, "steps": STEPS, "dtype": dtype}
        for batch, slots, dtype in product((1, 64), (7, 24), dtypes)
    ]


def lean_step(model: SlotFormer, past: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """SlotFormer with frames embedded once, and its last layer run for the newest frame alone.

    Takes the embedded frames [B, T, N, D] and their time codes [T, 1, D]. Returns the next slots, and the next `past`.
    """
    _, _, slot_count, dim = past.shape
    x = (past + codes).flatten(1, 2)
    layers = model.transformer_encoder.layers
    for layer in layers:
        attention = layer.self_attn
        weight = attention.in_proj_weight
        bias = attention.in_proj_bias
        normed = layer.norm1(x)
        if layer is layers[-1]:
            x = x[:, -slot_count:]
            q = functional.linear(normed[:, -slot_count:], weight[:dim], bias[:dim])
            k, v = functional.linear(normed, weight[dim:], bias[dim:]).chunk(2, 2)
        else:
            q, k, v = functional.linear(normed, weight, bias).chunk(3, 2)
        q, k, v = (each.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for each in (q, k, v))
        x = x + attention.out_proj(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x + layer.linear2(layer.linear1(layer.norm2(x)).relu_())
    slots = model.out_proj(x)
    return slots, torch.cat([past[:, 1:], model.in_proj(slots)[:, None]], dim=1)


def lean_rollout(step: LeanStep, model: SlotFormer, clip: Tensor, steps: int) -> Tensor:
    """Predict [B, steps, N, D] from a clip [B, BURN_IN, N, D], by `lean_step` or its compiled form."""
    past = model.in_proj(clip)
    codes = age_codes(BURN_IN, past.shape[3], past).flip(0)[:, None]
    future = []
    for _ in range(steps):
        slots, past = step(model, past, codes)
        future.append(slots)
    return torch.stack(future, dim=1)


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """Our dynamics model, and SlotFormer both unmodified and in its lean form."""
    torch.manual_seed(0)
    dtype = getattr(torch, case["dtype"])
    steps = case["steps"]
    sizes: dict[str, Any] = TOY if case.get("toy") else CLEVRER
    ours = STATMDynamics(SLOT_DIM, capacity=BURN_IN, **sizes).to(device, dtype).eval()
    slotformer = SlotFormer(**sizes).to(device, dtype).eval()
    clip = torch.randn(case["batch"], BURN_IN, case["slots"], SLOT_DIM, dtype=dtype, device=device)
    forms: dict[str, Callable[[Tensor, int], Tensor]] = {
        "ours": ours.rollout,
        "unmodified": slotformer.rollout,
        "lean": partial(lean_rollout, lean_step, slotformer),
    }
    if compiled:  # frozen, so that the compiler may pack the weights
        step = torch.compile(lean_step, fullgraph=True, dynamic=False)
        forms["compiled lean"] = compat.with_frozen_weights(partial(lean_rollout, step, slotformer))
    calls: dict[str, Call] = {name: torch.no_grad()(partial(form, clip, steps)) for name, form in forms.items()}
    weights = sum(x.numel() for x in ours.parameters())
    tokens = case["batch"] * case["slots"] * steps
    return Contest(calls, necessary_bytes=steps * weights * dtype.itemsize, flops=2 * weights * tokens)


SUITE = Suite(cases, contest, groups=("dtype", "batch"), sizes={name: name for name in ("batch", "slots", "steps")})
