"""`time_space_attention` against float64, on every backend."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

from statm_kernels import time_space_attention, use_backend
from tests.support.compare import TOLERANCE, assert_agree, differentiable, evaluate, evaluate_exactly
from tests.support.time_space_cases import AGES, LAYOUTS, SPACE, TIME, Case, assert_matches_float64, time_space_cases

pytestmark = pytest.mark.real_tiles
EVERYTHING = Case(counts=(3, 12), ages=AGES, masked=True, dropout_p=0.25, scale=0.3)
both_temporals = pytest.mark.parametrize("temporal", ["cs", "as"])


def test_random_calls(backend, device):
    @settings(max_examples=20 if backend == "triton" else 250)
    @given(time_space_cases())
    def check(case):
        torch.manual_seed(0)
        assert_matches_float64(case, device)

    check()


@both_temporals
def test_reference_is_the_textbook_formula(temporal):
    """The reference against loops over a list of frames, oldest first."""
    case = replace(EVERYTHING, temporal=temporal, dropout_p=0.0, separate=True, dtype=torch.float64)
    a = case.arguments("cpu")
    with use_backend("reference"):
        time, space = time_space_attention(**a)

    def attend(query, pairs):
        weights = [math.exp(case.scale * (query @ key).item()) for key, _ in pairs]
        return sum(weight * value for weight, (_, value) in zip(weights, pairs, strict=True)) / sum(weights)

    for b, count in enumerate(case.counts):
        shown = a["slot_mask"][b].nonzero().flatten().tolist()
        frames = range(max(0, count - case.length), count)
        for n in range(case.slots):
            for h in range(case.heads):
                past = [
                    tuple(a[ring][b, f % case.length, m, h] + a[f"age_{ring}"][count - 1 - f, h] for ring in TIME[1:])
                    for f in frames
                    for m in ([n] if temporal == "cs" else shown)
                ]
                others = [(a["k"][b, m, h], a["v"][b, m, h]) for m in shown]
                torch.testing.assert_close(time[b, n, h], attend(a["q_time"][b, n, h], past))
                torch.testing.assert_close(space[b, n, h], attend(a["q"][b, n, h], others))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@both_temporals
def test_every_keyword_at_once(backend, device, temporal, dtype):
    assert_matches_float64(replace(EVERYTHING, temporal=temporal, dtype=dtype, separate=temporal == "as"), device)


@pytest.mark.parametrize(
    ("slots", "width"), [(1, 16), (7, 18), (11, 48), (15, 242), (17, 1), (24, 64), (33, 100), (64, 256)]
)
@both_temporals
def test_sizes(backend, device, slots, width, temporal):
    assert_matches_float64(Case(batch=1, length=3, slots=slots, heads=1, width=width, temporal=temporal), device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_views(backend, device, layout):
    assert_matches_float64(Case(layout=layout, ages=AGES, counts=(2, 7)), device)


def test_long_memory_in_half_precision(backend, device):
    assert_matches_float64(Case(batch=1, length=1369, slots=2, heads=1, dtype=torch.float16, counts=(1300,)), device)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"slots": 0}, {"heads": 0}, {"length": 0}], ids=str)
@both_temporals
def test_empty_tensors(backend, device, empty, temporal):
    assert_matches_float64(Case(**empty, ages=AGES, temporal=temporal), device)


@both_temporals
def test_nothing_to_attend_to_gives_zeros(backend, device, temporal):
    arguments = Case(counts=(0, 0), masked=True, temporal=temporal).arguments(device)
    arguments["slot_mask"][:] = False
    assert all((x == 0).all() for x in evaluate(arguments).values())


@both_temporals
def test_hidden_slots_are_never_read(backend, device, temporal):
    """The first tile of keys is all hidden, and holds NaN."""
    arguments = Case(batch=1, length=2, slots=40, heads=1, masked=True, temporal=temporal).arguments(device)
    arguments["slot_mask"][:, :33], arguments["slot_mask"][:, 33:] = False, True
    expected = evaluate_exactly(arguments)
    for name in ("k", "v", *(TIME[1:] if temporal == "as" else ())):
        arguments[name].data[..., :33, :, :] = torch.nan
    assert_agree(evaluate(arguments), expected, 1e-5)


@pytest.mark.parametrize("logit", [-3e4, 3e4])
@both_temporals
def test_weights_sum_to_one_at_extreme_logits(backend, device, logit, temporal):
    """Padding lanes have logit 0, and would take all the weight if they joined the softmax."""
    a = Case(slots=11, temporal=temporal, scale=logit / 32, separate=True).arguments(device)
    got = evaluate(a | {name: torch.ones_like(x, requires_grad=True) for name, x in differentiable(a).items()})
    torch.testing.assert_close(got["out 0"], torch.ones_like(got["out 0"]))
    torch.testing.assert_close(got["out 1"], torch.ones_like(got["out 1"]))
    assert all(x.isfinite().all() for x in got.values())


@pytest.mark.parametrize("name", TIME + SPACE)
def test_nan_in_a_visible_input_shows(backend, device, name):
    arguments = Case().arguments(device)
    arguments[name].data[0].view(-1)[0] = torch.nan
    out = time_space_attention(**arguments)
    assert out[0, 0, 0].isnan().any()
    assert out[1].isfinite().all()


def test_counts_of_every_kind(backend, device):
    arguments = Case(ages=AGES).arguments(device)
    expected = time_space_attention(**arguments, count=torch.tensor([7, 7], device=device))
    seven = torch.tensor(7, device=device)
    for count in (7, seven.int().repeat(2), seven.expand(2), seven.repeat(2) + 5 * 2**40):
        assert torch.equal(time_space_attention(**arguments, count=count), expected)
    assert torch.equal(time_space_attention(**arguments), time_space_attention(**arguments, count=5))
    negative = time_space_attention(**arguments, count=-seven.repeat(2))
    assert torch.equal(negative, time_space_attention(**arguments, count=0))


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@both_temporals
def test_equal_slots_get_equal_outputs(backend, device, temporal, dtype):
    arguments = Case(batch=1, length=9, slots=19, heads=3, width=48, dtype=dtype, temporal=temporal).arguments(device)
    twins = [0, 3, 8, 15, 16, 18]
    for x in differentiable(arguments).values():
        x.data[..., twins, :, :] = x.data[..., :1, :, :].clone()
    out = time_space_attention(**arguments)
    assert all(torch.equal(out[:, twin], out[:, 0]) for twin in twins)


@both_temporals
def test_results_repeat_bit_for_bit(backend, device, temporal):
    on_gpu = device == "cuda"
    case = replace(EVERYTHING, temporal=temporal, **({"batch": 200, "counts": (3, 12) * 100} if on_gpu else {}))
    arguments = case.arguments(device)
    first = evaluate(arguments)
    for _ in range(1 if backend == "triton" and not on_gpu else 20):
        assert_agree(evaluate(arguments), first, 0)


def test_dropout_drops_its_share_and_keeps_the_mean(backend, device):
    """With uniform weights and one-hot values, the output is the mask itself."""
    zeros = torch.zeros(4, 16, 2, 16, device=device)
    eye, ring = torch.eye(16, device=device), zeros[:, None].expand(-1, 16, -1, -1, -1)
    values, v = eye[None, :, None, None].expand_as(ring), eye[None, :, None].expand_as(zeros)

    def masks(p):
        return 16 * torch.stack(time_space_attention(zeros, ring, values, zeros, zeros, v, dropout_p=p, separate=True))

    first, second = masks(0.25), masks(0.25)
    torch.testing.assert_close(first, (first > 0) / 0.75)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    # Independent draws agree with probability 0.25² + 0.75²: between calls, and along each axis.
    for other in (second, *(first.roll(1, axis) for axis in range(5))):
        assert ((first > 0) == (other > 0)).float().mean().item() == pytest.approx(0.625, abs=0.04)
    assert (masks(1.0) == 0).all()
