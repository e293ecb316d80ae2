"""The STATM block against PyTorch that caches keys and values, with the published formulation beside them."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from statm_kernels.diagnostics import rivals
from statm_kernels.diagnostics.bench.suite import Case, Contest, Size, Suite, dtypes_for
from statm_kernels.diagnostics.bench.suites.block_rivals import (
    Attention,
    KVCache,
    growing_step,
    published_step,
    ring_step,
)
from statm_kernels.diagnostics.bench.suites.plain import with_torch_linears
from statm_kernels.diagnostics.timing import Call
from statm_kernels.layers.statm import STATM
from statm_kernels.memory import RingMemory

P = ParamSpec("P")
T = TypeVar("T")

OBSERVED = 6  # frames before a rollout
ROLLOUT_STEPS = 42
# Each kind of work, with its number of frames.
WORKS = (("step", 1), ("rollout", ROLLOUT_STEPS), ("loop", 6), ("loop", 24), ("sequence", 6), ("sequence", 24))


class Shape(NamedTuple):
    """The sizes of a case."""

    batch: int
    slots: int
    qkv: int
    mlp: int
    dtype: str
    dim: int = 128
    heads: int = 4
    memory: int = 24


def cases(device: torch.device, size: Size) -> list[Case]:
    """The cases of a run of this size: each of `WORKS` at each shape."""
    dtypes = dtypes_for(device, size)
    statm_savi = Shape(batch=32, slots=11, qkv=128, mlp=256, dtype=dtypes[-1])
    statm_savi_pp = Shape(batch=32, slots=24, qkv=256, mlp=1024, dtype=dtypes[-1])
    if size == "toy":
        shapes = [Shape(batch=2, slots=3, qkv=16, mlp=16, dtype=dtypes[-1])]
    elif size == "quick":
        shapes = [statm_savi._replace(batch=32 if device.type == "cuda" else 8)]
    elif size == "short":
        shapes = [statm_savi._replace(dtype=dtype) for dtype in dtypes]
    else:
        shapes = [statm_savi._replace(batch=batch, dtype=dtype) for batch, dtype in product((1, 32, 256), dtypes)]
        if device.type == "cuda":
            shapes += [statm_savi_pp._replace(dtype=dtype) for dtype in dtypes]
    works = [(work, frames) for work, frames in WORKS if size != "quick" or frames != 24]
    return [{"work": work, "frames": frames} | shape._asdict() for work, frames in works for shape in shapes]


def contest(case: Case, device: torch.device, compiled: bool) -> Contest:
    """The block and its rivals on the same weights. "step" and "rollout" are inference; the others have a backward."""
    torch.manual_seed(0)
    work = case["work"]
    dtype = getattr(torch, case["dtype"])
    dim = case["dim"]
    capacity = case["memory"]
    block = STATM(dim, case["heads"], qkv_dim=case["qkv"], mlp_dim=case["mlp"], capacity=capacity).to(device, dtype)
    frames: int = case["frames"]
    clip_frames = {"step": capacity, "rollout": min(OBSERVED, capacity)}.get(work, frames)
    clip = torch.randn(case["batch"], clip_frames, case["slots"], dim, dtype=dtype, device=device)
    attentions: dict[str, Attention] = {rival.__name__: rival for rival in rivals.EAGER}
    if compiled:  # of the compiled forms, the one that the op's own benchmark finds fastest there
        fused_space = device.type == "cuda" and case["slots"] > 16 and case["batch"] > 1
        attentions["compiled"] = rivals.mixed if fused_space else rivals.broadcast

    inference = work in ("step", "rollout")
    calls: dict[str, Call]
    if inference:
        build = _steps if work == "step" else _rollouts
        calls = {name: torch.no_grad()(call) for name, call in build(block, clip, attentions).items()}
    else:
        leaves = [clip.requires_grad_(), *block.parameters()]
        forwards = _training_loops(block, clip, attentions, as_sequence=work == "sequence")
        calls = {name: _with_backward(forward, leaves) for name, forward in forwards.items()}

    weights = sum(x.numel() for x in block.parameters())
    tokens = case["batch"] * case["slots"] * frames
    passes = 1 if inference else 3  # a backward pass costs two forward ones
    ring_elements = 2 * capacity * tokens * case["qkv"] if work == "step" else 0
    elements = weights + 2 * tokens * dim + ring_elements
    return Contest(
        calls,
        necessary_bytes=passes * elements * dtype.itemsize,
        flops=passes * 2 * weights * tokens,
        shown="published",
    )


def _with_backward(forward: Callable[[], Tensor], leaves: list[Tensor]) -> Call:
    return rivals.with_backward(lambda: (forward(),), leaves)


def _for_rival(name: str, function: Callable[P, T], *, dynamic: bool | None = False) -> Callable[P, T]:
    """`function`, compiled if the rival is the one named "compiled"."""
    return torch.compile(function, fullgraph=True, dynamic=dynamic) if name == "compiled" else function


@torch.no_grad()
def _steps(block: STATM, clip: Tensor, attentions: dict[str, Attention]) -> dict[str, Call]:
    """One step on a full memory."""
    plain = with_torch_linears(block)
    capacity = clip.shape[1]
    history = [x.contiguous() for x in clip.unbind(1)]
    slots = history[-1]
    stream = RingMemory(capacity).stream()
    for frame in (slots, *history[:-1]):  # the timed step replaces the first of these
        block(frame, stream)
    ring = KVCache(rivals.heads_first(stream.keys), rivals.heads_first(stream.values))
    position = torch.zeros(1, dtype=torch.int64, device=clip.device)
    calls: dict[str, Call] = {"ours": lambda: block(slots, stream)[0]}
    for name, attention in attentions.items():
        calls[name] = partial(_for_rival(name, ring_step), plain, attention, slots, ring, position, capacity)
    calls["published"] = partial(published_step, plain, rivals.einsum, history)
    return calls


def _rollouts(block: STATM, clip: Tensor, attentions: dict[str, Attention]) -> dict[str, Call]:
    """`ROLLOUT_STEPS` predictions after the clip, each from the one before."""
    plain = with_torch_linears(block)
    batch, frames, slots, _ = clip.shape
    capacity = cast(int, block.capacity)
    ring_shape = (batch, block.heads, slots, capacity, block.attention.head_dim)
    ring = KVCache(clip.new_empty(ring_shape), clip.new_empty(ring_shape))
    positions = [torch.tensor([t], device=clip.device) for t in range(capacity)]

    def cached(step: Callable[..., Tensor], attention: Attention) -> Tensor:
        layer = block.attention.in_proj
        split = 4 * block.attention.qkv_dim  # where the weights of k_time and v_time start
        observed = torch.nn.functional.linear(clip[:, :-1], layer.weight[split:], layer.bias[split:])
        keys, values = observed.unflatten(-1, (2, block.heads, -1)).permute(3, 0, 4, 2, 1, 5)
        ring.keys[:, :, :, : frames - 1] = keys
        ring.values[:, :, :, : frames - 1] = values
        future = [clip[:, -1].contiguous()]
        for t in range(frames - 1, frames - 1 + ROLLOUT_STEPS):
            filled = min(t + 1, capacity)
            future.append(step(plain, attention, future[-1], ring, positions[t % capacity], filled))
        return torch.stack(future[1:], 1)

    def published() -> Tensor:
        history = list(clip.unbind(1))
        for _ in range(ROLLOUT_STEPS):
            history.append(published_step(plain, rivals.einsum, history[-capacity:]))
        return torch.stack(history[frames:], 1)

    calls: dict[str, Call] = {"ours": partial(block.rollout, clip, ROLLOUT_STEPS)}
    for name, attention in attentions.items():
        calls[name] = partial(cached, _for_rival(name, ring_step, dynamic=None), attention)
    calls["published"] = published
    return calls


def _training_loops(
    block: STATM, clip: Tensor, attentions: dict[str, Attention], *, as_sequence: bool
) -> dict[str, Callable[[], Tensor]]:
    """A prediction from each frame of the clip. With `as_sequence`, ours is one call of `block.sequence`."""
    plain = with_torch_linears(block)

    def loop(step: Callable[..., tuple[Tensor, object]], clip: Tensor, state: object = None) -> Tensor:
        predictions = []
        for slots in clip.unbind(1):
            predicted, state = step(slots, state)
            predictions.append(predicted)
        return torch.stack(predictions, 1)

    def published(slots: Tensor, past: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        history = [*past, slots][-cast(int, block.capacity) :]
        return published_step(plain, rivals.einsum, history), history

    forwards: dict[str, Callable[[], Tensor]] = {}
    forwards["ours"] = partial(block.sequence, clip) if as_sequence else partial(loop, block, clip)
    for name, attention in attentions.items():
        # A short clip compiles whole, which is fastest. A long one would take minutes, so there the step is compiled.
        if clip.shape[1] <= OBSERVED:
            step = partial(growing_step, plain, attention)
            forwards[name] = partial(_for_rival(name, loop), step, clip)
        else:
            step = partial(_for_rival(name, growing_step, dynamic=None), plain, attention)
            forwards[name] = partial(loop, step, clip)
    forwards["published"] = partial(loop, published, clip, [])
    return forwards


SUITE = Suite(
    cases,
    contest,
    groups=("work",),
    sizes={name: name for name in ("batch", "slots", "dim", "heads", "memory")} | {"qkv_dim": "qkv", "hidden": "mlp"},
)
