"""No argument leads a C++ kernel outside its tensors. Stray reads show only under `make test-sanitized`."""

import contextlib
import random

import pytest
import torch

from statm_kernels import STATM, BroadcastDecoder, SlotAttention, STATMDynamics, ragged_attention, slot_attention
from statm_kernels.ops.group_norm.op import group_norm
from tests.support.compare import evaluate
from tests.support.time_space_cases import Case

_cpu = pytest.importorskip("statm_kernels._cpu")

KERNELS = [
    name
    for name in dir(_cpu)
    if callable(getattr(_cpu, name)) and not name.startswith("_") and "instruction" not in name
]
NUMBERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 1000, 2**31 - 1, 2**40, 2**63 - 1]
ROUNDS = 150


def use_every_kernel():
    for temporal in ("cs", "as"):
        evaluate(
            Case(3, 4, 5, 2, 18, temporal=temporal, dropout_p=0.1, ages=("age_keys", "age_values")).arguments("cpu")
        )
    clip, shown = torch.randn(2, 4, 5, 20, requires_grad=True), torch.rand(2, 5) > 0.3
    block, q = STATM(20, 2, 18, 30, capacity=3), clip.flatten(0, 1)
    offsets = torch.tensor([0, 0, 3, 8])
    results = [
        block.rollout(clip, 2, slot_mask=shown),
        block.sequence(clip),
        SlotAttention(20, 7)(clip[:, 0], torch.randn(2, 70, 7), True, slot_mask=shown)[1],
        slot_attention(q, q, q),
        group_norm(torch.nn.GroupNorm(2, 4), clip, clip),
        ragged_attention(q, q, q, offsets, offsets.int(), dropout_p=0.1),
        BroadcastDecoder(20, 12, 3, 16, (2, 2, 1))(clip[0, :1])[1],
    ]
    sum(x.square().sum() for x in results).backward()
    with torch.no_grad():
        block.rollout(clip, 2, slot_mask=shown)
        STATMDynamics(20, 72, 2, 8, 1).eval().rollout(clip, 1)


@pytest.fixture(scope="module")
def calls():
    """Valid calls of each kernel."""
    found = {name: [] for name in KERNELS}

    def noting(name, kernel):
        def note(tensors, *options):
            kernel(tensors, *options)
            found[name].append(([x if x is None else x.detach().clone() for x in tensors], options))

        return note

    with pytest.MonkeyPatch.context() as patch, torch.random.fork_rng():
        torch.manual_seed(0)
        for name in KERNELS:
            patch.setattr(_cpu, name, noting(name, getattr(_cpu, name)))
        use_every_kernel()
    return found


def resized(x, sizes):
    """Cut, or repeated."""
    for axis, size in enumerate(sizes):
        x = x.index_select(axis, torch.arange(size) % x.shape[axis])
    return x


def spoiled(x, rng):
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
        changes += [
            lambda: x.index_fill(0, torch.tensor(rng.randrange(len(x))), torch.tensor(rng.choice(NUMBERS)).to(x))
        ] * 8
    return rng.choice(changes)()


def fenced(x):
    """The same tensor amid a larger one, and a check that nothing around it was written."""
    if x is None or x.is_meta or not x.is_contiguous():
        return x, lambda: True
    whole = x.new_ones(x.numel() + 128)
    return whole[64:-64].view(x.shape).copy_(x), lambda: bool(whole[:64].eq(1).all() and whole[-64:].eq(1).all())


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", KERNELS)
def test_spoiled_arguments_are_refused_or_harmless(name, calls):
    rng, ran = random.Random(name), 0
    for _ in range(ROUNDS):
        tensors, options = map(list, rng.choice(calls[name]))
        kind, place = rng.choice(["tensor", "tensor", "size", "option"]), rng.randrange(len(tensors))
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
            options[place] = not options[place] if isinstance(options[place], bool) else rng.choice(NUMBERS)
        guarded, checks = zip(*map(fenced, tensors), strict=True)
        bare = tuple(x.clone() if x is not None and x.is_contiguous() else x for x in tensors)
        with contextlib.suppress(ValueError, TypeError, BufferError, RuntimeError):
            for each in (guarded, bare):
                getattr(_cpu, name)(each, *options)
            ran += 1
        assert all(check() for check in checks)
    assert 0 < ran < ROUNDS
