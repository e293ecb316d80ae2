"""The STATM block against PyTorch that caches keys and values, with the published formulation beside them."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bench.suite import Case, Contest, Size, Suite
from bench.suites.block_rivals import growing_step, published_step, ring_step
from statm_kernels import STATM, RingMemory
from statm_kernels.diagnostics import rivals
from statm_kernels.diagnostics.timing import Call

CAPACITY, OBSERVED, STEPS = 24, 6, 42
WORKS = (("step", 1), ("rollout", STEPS), ("loop", 6), ("loop", 24), ("sequence", 6), ("sequence", 24))
SMALL, LARGE = (11, 128, 256), (24, 256, 1024)  # slots, qkv and MLP widths of STATM-SAVi and of STATM-SAVi++


def cases(device: torch.device, size: Size) -> list[Case]:
    half = "bfloat16" if device.type == "cuda" else "float32"
    if size == "toy":
        shapes = [(2, (3, 16, 16), "float32")]
    elif size == "short":
        shapes = [(32, SMALL, half)]
    else:
        shapes = [(batch, SMALL, dtype) for batch, dtype in product((1, 32, 256), dict.fromkeys(("float32", half)))]
        shapes += [(32, LARGE, half)] * (device.type == "cuda")
    names = ("work", "frames", "batch", "slots", "qkv", "mlp", "dtype")
    return [
        dict(zip(names, (*work, batch, *widths, dtype), strict=True))
        for work in WORKS
        for batch, widths, dtype in shapes
    ]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    torch.manual_seed(0)
    work, frames, dtype = case["work"], case["frames"], getattr(torch, case["dtype"])
    block = STATM(qkv_dim=case["qkv"], mlp_dim=case["mlp"], capacity=CAPACITY).to(device, dtype)
    given = {"step": CAPACITY, "rollout": OBSERVED}.get(work, int(frames))
    clip = torch.randn(case["batch"], given, case["slots"], 128, dtype=dtype, device=device)
    attentions: dict[str, Any] = {rival.__name__: rival for rival in rivals.EAGER}
    if compiled:  # of the compiled forms, the one that the op's own benchmark finds fastest there
        fused_space = device.type == "cuda" and case["slots"] > 16 and case["batch"] > 1
        attentions["compiled"] = rivals.mixed if fused_space else rivals.broadcast
    if work in ("step", "rollout"):
        calls = {
            name: torch.no_grad()(call)
            for name, call in (_steps if work == "step" else _rollouts)(block, clip, attentions).items()
        }
    else:
        leaves = [clip.requires_grad_(), *block.parameters()]
        forwards = loops(block, clip, attentions, work == "sequence")
        calls = {
            name: rivals.with_backward(partial(lambda forward: (forward(),), forward), leaves)
            for name, forward in forwards.items()
        }

    weights, tokens = sum(x.numel() for x in block.parameters()), case["batch"] * case["slots"] * frames
    passes = 1 if work in ("step", "rollout") else 3
    moved = weights + tokens * 256 + (2 * CAPACITY * tokens * case["qkv"] if work == "step" else 0)
    return Contest(calls, passes * moved * dtype.itemsize, flops=passes * 2 * weights * tokens, shown="published")


def _step_of(step: Callable, name: str, dynamic: bool | None = False) -> Callable:
    return torch.compile(step, fullgraph=True, dynamic=dynamic) if name == "compiled" else step


@torch.no_grad()
def _steps(block: STATM, clip: Tensor, attentions: dict[str, Any]) -> dict[str, Call]:
    """One step on a full memory."""
    history, stream = [x.contiguous() for x in clip.unbind(1)], RingMemory(CAPACITY).stream()
    slots = history[-1]
    for frame in (slots, *history[:-1]):  # the timed step replaces the first of these
        block(frame, stream)
    ring = [rivals.heads_first(x) for x in (stream.keys, stream.values)]
    position = torch.zeros(1, dtype=torch.int64, device=clip.device)
    calls: dict[str, Call] = {"ours": lambda: block(slots, stream)[0]}
    for name, attention in attentions.items():
        calls[name] = partial(_step_of(ring_step, name), block, attention, slots, ring, position, CAPACITY)
    return calls | {"published": partial(published_step, block, rivals.einsum, history)}


def _rollouts(block: STATM, clip: Tensor, attentions: dict[str, Any]) -> dict[str, Call]:
    ring = [clip.new_empty(len(clip), block.heads, clip.shape[2], CAPACITY, block.attention.head_dim) for _ in "kv"]
    positions = [torch.tensor([t], device=clip.device) for t in range(CAPACITY)]

    def cached(step: Callable, attention: Any) -> Tensor:
        layer, split = block.attention.in_proj, 4 * block.attention.qkv_dim
        seen = torch.nn.functional.linear(clip[:, :-1], layer.weight[split:], layer.bias[split:])
        for half, entries in zip(ring, seen.unflatten(-1, (2, block.heads, -1)).permute(3, 0, 4, 2, 1, 5), strict=True):
            half[:, :, :, : OBSERVED - 1] = entries
        future = [clip[:, -1].contiguous()]
        for t in range(OBSERVED - 1, OBSERVED - 1 + STEPS):
            future.append(step(block, attention, future[-1], ring, positions[t % CAPACITY], min(t + 1, CAPACITY)))
        return torch.stack(future[1:], 1)

    def published() -> Tensor:
        history = list(clip.unbind(1))
        for _ in range(STEPS):
            history.append(published_step(block, rivals.einsum, history[-CAPACITY:]))
        return torch.stack(history[OBSERVED:], 1)

    calls: dict[str, Call] = {
        name: partial(cached, _step_of(ring_step, name, None), attention) for name, attention in attentions.items()
    }
    return {"ours": partial(block.rollout, clip, STEPS)} | calls | {"published": published}


def loops(block: STATM, clip: Tensor, attentions: dict[str, Any], at_once: bool) -> dict[str, Callable[[], Tensor]]:
    def loop(step: Callable, clip: Tensor, state: Any = ()) -> Tensor:
        predictions = []
        for slots in clip.unbind(1):
            predicted, state = step(slots, state)
            predictions.append(predicted)
        return torch.stack(predictions, 1)

    def published(slots: Tensor, history: tuple) -> tuple:
        return published_step(block, rivals.einsum, [*history, slots]), (*history, slots)

    forwards: dict[str, Callable[[], Tensor]] = {
        "ours": partial(block.sequence, clip) if at_once else partial(loop, block, clip, None)
    }
    for name, attention in attentions.items():
        # A short clip compiles whole, which is fastest. A long one would take minutes, so there the step is compiled.
        if clip.shape[1] <= OBSERVED:
            forwards[name] = partial(_step_of(loop, name), partial(growing_step, block, attention), clip)
        else:
            forwards[name] = partial(loop, partial(_step_of(growing_step, name, None), block, attention), clip)
    return forwards | {"published": partial(loop, published, clip)}


SUITE = Suite(cases, contest, groups=("work",))
