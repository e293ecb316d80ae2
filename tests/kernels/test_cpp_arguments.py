"""No argument leads a C++ kernel outside its tensors. Stray reads show only under `make test-sanitized`."""

import contextlib
import random

import pytest
import torch

from statm_kernels import (
    STATM,
    BroadcastDecoder,
    MLPDecoder,
    SlotAttention,
    STATMDynamics,
    ragged_attention,
    slot_attention,
    use_backend,
)
from statm_kernels.ops.group_norm.op import group_norm
from tests.support.compare import evaluate
from tests.support.time_space_cases import AGES, Case

_cpu = pytest.importorskip("statm_kernels._cpu")

KERNELS = [
    name
    for name in dir(_cpu)
    if callable(getattr(_cpu, name)) and not name.startswith("_") and "instruction" not in name
]
EXTREME_NUMBERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 1000, 2**31 - 1, 2**40, 2**63 - 1]
ROUNDS = 150


def use_every_kernel():
    for temporal in ("cs", "as"):
        case = Case(batch=3, length=4, slots=5, heads=2, width=18, temporal=temporal, dropout_p=0.1, ages=AGES)
        evaluate(case.arguments("cpu"))
    clip = torch.randn(2, 4, 5, 20, requires_grad=True)
    slot_mask = torch.rand(2, 5) > 0.3
    block = STATM(dim=20, heads=2, qkv_dim=18, mlp_dim=30, capacity=3)
    q = clip.flatten(0, 1)
    offsets = torch.tensor([0, 0, 3, 8])
    results = [
        block.rollout(clip, 2, slot_mask=slot_mask),
        block.sequence(clip),
        SlotAttention(20, 7)(clip[:, 0], torch.randn(2, 70, 7), True, slot_mask=slot_mask)[1],
        slot_attention(q, q, q),
        group_norm(torch.nn.GroupNorm(2, 4), clip, clip),
        ragged_attention(q, q, q, offsets, offsets.int(), dropout_p=0.1),
        BroadcastDecoder(20, 12, 3, 16, (2, 2, 1))(clip[0, :1])[1],
        MLPDecoder(20, 3, 5, (70, 130, 9))(clip[0])[1],
    ]
    sum(x.square().sum() for x in results).backward()
    with torch.no_grad():
        block.rollout(clip, 2, slot_mask=slot_mask)
        STATMDynamics(20, 72, 2, 8, 1).eval().rollout(clip, 1)


@pytest.fixture(scope="module")
def calls():
    """Valid calls of each kernel, as (tensors, options)."""
    recorded = {name: [] for name in KERNELS}

    def recording(name, kernel):
        def record(tensors, *options):
            kernel(tensors, *options)
            recorded[name].append(([x if x is None else x.detach().clone() for x in tensors], options))

        return record

    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng(), use_backend("cpp"):
        torch.manual_seed(0)
        for name in KERNELS:
            patch.setattr(_cpu, name, recording(name, getattr(_cpu, name)))
        use_every_kernel()
    return recorded


def resized(x, sizes):
    """Cut or repeat `x` along its first axes, to these sizes."""
    for axis, size in enumerate(sizes):
        x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def spoiled(x, rng):
    """Return `x` with a wrong shape, dtype, layout, device or entry, or leave it out."""
    if x is None:
        return torch.zeros([rng.randint(0, 3) for _ in range(rng.randint(0, 6))])
    if not x.numel() or not x.ndim:
        return None
    axis = rng.randrange(x.ndim)
    changes = [
        lambda: None,
        lambda: x[0],
        lambda: x[None],
        lambda: x.to(rng.choice([torch.half, torch.bfloat16, torch.float, torch.double, torch.int, torch.bool])),
        lambda: resized(x, [*x.shape[:axis], rng.randint(0, 2 * x.shape[axis])]),
        lambda: x.transpose(0, axis).contiguous().transpose(0, axis),
        lambda: x.narrow(axis, 0, 1).clone().expand(x.shape),
        lambda: x.to("meta"),
    ]
    if x.dtype in (torch.int64, torch.int32) and not x.is_meta:

        def with_extreme_entry():
            row = torch.tensor(rng.randrange(len(x)))
            return x.index_fill(0, row, torch.tensor(rng.choice(EXTREME_NUMBERS)).to(x))

        changes += [with_extreme_entry] * 8  # offsets and counts decide where a kernel reads
    return rng.choice(changes)()


def fenced(x):
    """The same tensor amid a larger one, and a check that nothing around it was written."""
    if x is None or x.is_meta or not x.is_contiguous():
        return x, lambda: True
    whole = x.new_ones(x.numel() + 128)

    def fence_is_intact():
        return bool(whole[:64].eq(1).all() and whole[-64:].eq(1).all())

    return whole[64:-64].view(x.shape).copy_(x), fence_is_intact


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.private_api
def test_spoiled_arguments_are_refused_or_harmless(name, calls):
    rng = random.Random(name)
    accepted = 0
    for _ in range(ROUNDS):
        tensors, options = map(list, rng.choice(calls[name]))
        kind = rng.choice(["tensor", "tensor", "size", "option"])
        place = rng.randrange(len(tensors))
        if kind == "tensor":
            tensors[place] = spoiled(tensors[place], rng)
        elif kind == "size":  # in all tensors alike, which passes most checks
            old = rng.choice([size for x in tensors if x is not None for size in x.shape])
            new = rng.choice([0, 1, old + 1, 2 * old, 17])
            tensors = [
                x if x is None else resized(x, [new if size == old else size for size in x.shape]) for x in tensors
            ]
        else:
            place = rng.randrange(len(options))
            options[place] = not options[place] if isinstance(options[place], bool) else rng.choice(EXTREME_NUMBERS)
        guarded, checks = zip(*map(fenced, tensors), strict=True)
        unguarded = tuple(x.clone() if x is not None and x.is_contiguous() else x for x in tensors)
        with contextlib.suppress(ValueError, TypeError, BufferError, RuntimeError):
            for each in (guarded, unguarded):
                getattr(_cpu, name)(each, *options)
            accepted += 1
        assert all(check() for check in checks)
    assert 0 < accepted < ROUNDS
