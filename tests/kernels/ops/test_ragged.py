import numpy as np
import pytest
import torch
from hypothesis import given, settings

from statm_kernels import ragged_attention, use_backend
from statm_kernels.ops.ragged.arguments import Inputs, Options
from statm_kernels.ops.ragged.small_call import small_call
from tests.support.compare import assert_agree, evaluate, evaluate_exactly
from tests.support.ragged_cases import Groups, assert_ragged_attention_matches_float64, ragged_cases


def test_the_reference_is_attention_in_each_group():
    arguments = Groups(dtype=torch.float64).arguments("cpu")

    def one_by_one(q, k, v, q_offsets, k_offsets, **_):
        parts = (
            x.transpose(0, 1).tensor_split(at[1:-1], 1) for x, at in ((q, q_offsets), (k, k_offsets), (v, k_offsets))
        )
        attended = [(q @ k.mT / 18**0.5).softmax(2) @ v for q, k, v in zip(*parts, strict=True)]
        return torch.cat(attended, 1).transpose(0, 1)

    assert_agree(evaluate_exactly(arguments, ragged_attention), evaluate(arguments, one_by_one), 1e-12)


@settings(max_examples=15)
@given(case=ragged_cases)
def test_random_calls(backend, device, case):
    torch.manual_seed(0)
    assert_ragged_attention_matches_float64(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Groups(width=242, dropout_p=0.1),
        Groups(((8, 4), (8, 1)), heads=1, width=600, dtype=torch.bfloat16),
        Groups(()),
        Groups(((0, 0),) * 40 + ((2, 2),) + ((0, 0),) * 40),
        Groups(((8, 4), (8, 1), (8, 2)), heads=1, width=1030, dropout_p=0.1),
        Groups(((16, 32), (16, 33), (2, 15), (35, 3)), heads=1, width=70, dropout_p=0.1),
        Groups(((1, 1), *((0, 0),) * 1100, (2, 3), (0, 1), (1, 2)), heads=1, width=70),
    ],
    ids=["stket", "wide", "no groups", "mostly empty", "two spans", "around the kept keys", "a long search"],
)
def test_edge_sizes(backend, device, case):
    assert_ragged_attention_matches_float64(case, device)


# The first group ends on a tile's edge, and the others start off one.
LARGE = ((128, 64), (3, 0), (0, 5), (150, 171), (1, 1), (10, 50))


@pytest.mark.parametrize(
    "case",
    [
        Groups(LARGE, heads=2, width=18, dtype=torch.bfloat16, dropout_p=0.1, layout="packed"),
        Groups(LARGE, heads=1, width=40, index=torch.int32),
        Groups(((70, 50), (30, 47)), heads=1, width=70, dropout_p=0.1),
    ],
    ids=["aloe", "float32", "too wide to hold"],
)
def test_groups_that_are_large_on_average(backend, device, case):
    arguments = case.arguments(device)
    inputs = Inputs(*map(arguments.get, Inputs._fields))
    small_inputs, _ = small_call(inputs, Options())
    assert inputs.has_large_groups
    assert Inputs(*(x and x.make(torch.Generator()) for x in small_inputs)).has_large_groups
    assert_ragged_attention_matches_float64(case, device)


@pytest.mark.parametrize("sizes", [((2, 1), (3, 4)), ((50, 70),)], ids=["small", "large"])
def test_keys_and_values_far_from_zero_keep_the_queries_gradient(backend, device, sizes):
    """The offsets cancel in it, so subtracting delta only after rounding would lose its digits."""
    arguments = Groups(sizes, heads=1, dtype=torch.bfloat16).arguments(device)
    arguments["k"].data += 8
    arguments["v"].data += 8
    got, expected = (run(arguments, ragged_attention) for run in (evaluate, evaluate_exactly))
    assert_agree({"q": got["q"]}, {"q": expected["q"]}, 0.05)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", "qkv")
def test_nan_stays_in_its_large_group(backend, device, name):
    arguments = Groups(((50, 50),) * 2, heads=1).arguments(device)
    clean = evaluate(arguments, ragged_attention)
    arguments[name].data[50] = torch.nan
    spoiled = evaluate(arguments, ragged_attention)
    assert spoiled["out 0"][50].isnan().all()
    assert all(torch.equal(spoiled[key][:50], clean[key][:50]) for key in clean)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiny_groups_beside_a_large_one(device, dtype):
    sizes = [*torch.randint(5, (3000, 2)).tolist(), (300, 700)]
    assert_ragged_attention_matches_float64(
        Groups(tuple(sizes), width=242, dtype=dtype, layout="packed", dropout_p=0.1), device
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [18, 242])
@pytest.mark.parametrize("name", "qkv")
def test_nan_stays_in_its_group(backend, device, name, width):
    arguments = Groups(((2, 2),) * 3, heads=1, width=width).arguments(device)
    clean = evaluate(arguments, ragged_attention)
    arguments[name].data[2] = torch.nan
    spoiled, others = evaluate(arguments, ragged_attention), [0, 1, 4, 5]
    assert spoiled["out 0"][2].isnan().all()
    assert all(torch.equal(spoiled[key][others], clean[key][others]) for key in clean)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [18, 242])
def test_a_nan_gradient_reaches_its_own_group_alone(backend, device, width):
    arguments = Groups(((2, 2),) * 3, heads=1, width=width).arguments(device)
    out = ragged_attention(**arguments)
    grad_output = torch.ones_like(out)
    grad_output[2] = torch.nan
    grads = torch.autograd.grad(out, [arguments[name] for name in "qkv"], grad_output)
    spoiled_rows = [grad.isnan().flatten(1).any(1).nonzero().flatten().tolist() for grad in grads]
    assert spoiled_rows == [[2], [2, 3], [2, 3]]


@pytest.mark.parametrize("number", [np.float64, np.float32])
def test_numpy_options_act_as_pythons(backend, device, number):
    arguments = Groups(((2, 3), (1, 4))).arguments(device)
    got = evaluate(arguments | {"scale": number(0.125), "dropout_p": number(0.375)}, ragged_attention)
    assert_agree(got, evaluate(arguments | {"scale": 0.125, "dropout_p": 0.375}, ragged_attention), 0)
    assert_agree(got, evaluate_exactly(arguments | {"scale": 0.125, "dropout_p": 0.375}, ragged_attention), 1e-5)


def test_dropout_keeps_the_mean_and_differs_between_calls():
    q, offsets = torch.zeros(400, 4, 1), torch.tensor([0, 400])
    first, second = (ragged_attention(q, q, q + 1, offsets, offsets, dropout_p=0.25) for _ in range(2))
    assert first.mean().item() == pytest.approx(1, abs=0.005)
    assert first.std().item() == pytest.approx((1 / 3 / 400) ** 0.5, rel=0.1)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_compiles_whole_for_any_number_of_rows(device):
    compiled = torch.compile(ragged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, sizes in enumerate((Groups.sizes, ((3, 4), (2, 5), (6, 6)))):
        arguments = Groups(sizes).arguments(device)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_agree(evaluate(arguments, compiled), evaluate(arguments, ragged_attention), 0)
    tensors = [arguments[name] for name in ("q", "k", "v", "q_offsets", "k_offsets")]
    name = "triton" if device == "cuda" else "cpp"
    torch.library.opcheck(torch.ops.statm.ragged_attention_forward, (*tensors, None, None, 0.0, name, True))


@pytest.mark.parametrize("name", ["reference", "cpp"])
@pytest.mark.parametrize("offsets", [[1, 2, 4], [0, 5, 4], [0, 2, 3], [0, -1, 4], [0, 2, 9]], ids=str)
def test_wrong_offsets_are_named_on_a_cpu(name, offsets):
    arguments = Groups(((2, 2), (2, 2))).arguments("cpu") | {"k_offsets": torch.tensor(offsets)}
    with use_backend(name), pytest.raises(ValueError, match="k_offsets must rise from 0"):
        ragged_attention(**arguments)


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=[pytest.mark.triton])], indirect=True)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("width", [18, 70])
def test_wrong_offsets_stay_inside_the_tensors_in_triton(backend, device, width):
    wild = torch.tensor([-(2**40), 2**40, 1], device=device)
    for name in ("q_offsets", "k_offsets"):
        results = evaluate(Groups(((2, 2), (2, 2)), width=width).arguments(device) | {name: wild}, ragged_attention)
        assert results["out 0"].isfinite().all()


@pytest.mark.parametrize("backend", [pytest.param("triton", marks=[pytest.mark.triton])], indirect=True)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["q_offsets", "k_offsets"])
def test_a_wrong_last_offset_of_large_groups_is_cut_to_the_rows(backend, device, name):
    arguments = Groups(((50, 50),) * 2, heads=1).arguments(device)
    wild = torch.tensor([-(2**40), 50, 2**40], device=device)
    assert_agree(evaluate(arguments | {name: wild}, ragged_attention), evaluate(arguments, ragged_attention), 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.zeros(47, 3, 18)}, ValueError, "k must have shape"),
        ({"v": torch.zeros(4, 2, 18)}, ValueError, "v must have shape"),
        ({"v": torch.zeros(47, 2, 18).half()}, TypeError, "v is torch.float16"),
        ({"k_offsets": torch.tensor([0, 47])}, ValueError, "k_offsets must have shape"),
        ({"q_offsets": torch.zeros(8)}, TypeError, "int32 or int64"),
        ({"q_offsets": [0, 27]}, TypeError, "q_offsets must be a tensor"),
        ({"dropout_p": 2}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ragged_attention(**Groups().arguments("cpu") | change)


@pytest.mark.gpu
@pytest.mark.private_api
def test_no_host_read_and_no_new_binary_for_other_videos():
    from statm_kernels.runtime.triton_launch import binaries

    def run(sizes):
        arguments = Groups(sizes, heads=2, width=18, dropout_p=0.1).arguments("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            ragged_attention(**arguments).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run(Groups.sizes)
    run(((50, 50),))
    compiled = len(binaries)
    for sizes in (((1, 1),), ((16, 16),) * 16, ((1, 4),) * 2000 + ((0, 0),) * 70_000, ((128, 96),) * 3):
        run(sizes)
    assert len(binaries) == compiled
