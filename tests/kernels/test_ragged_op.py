from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from statm_kernels import ragged_attention, use_backend
from tests.kernels.cases import LAYOUTS, TOLERANCE, Case, assert_agree, evaluate, evaluate_exactly


@dataclass(frozen=True)
class Groups:
    sizes: tuple = ((2, 3), (0, 0), (1, 4), (0, 2), (3, 0), (20, 37), (1, 1))  # (queries, keys)
    heads: int = 2
    width: int = 18
    dtype: torch.dtype = torch.float32
    index: torch.dtype = torch.int64
    layout: str = "dense"
    scale: float | None = None
    dropout_p: float = 0.0

    def arguments(self, device):
        offsets = torch.tensor([(0, 0), *self.sizes], device=device).cumsum(0).to(self.index)
        draw = Case(dtype=self.dtype, layout=self.layout).draw
        rows = dict(zip("qkv", offsets[-1, [0, 1, 1]].tolist(), strict=True))
        tensors = {name: draw((count, self.heads, self.width), device).requires_grad_() for name, count in rows.items()}
        options = {"scale": self.scale, "dropout_p": self.dropout_p}
        return tensors | options | {"q_offsets": offsets[:, 0], "k_offsets": offsets[:, 1]}


def assert_matches_float64(case, device):
    arguments = case.arguments(device)
    got = evaluate(arguments, ragged_attention)
    assert {x.dtype for x in got.values()} == {case.dtype}
    assert_agree(got, evaluate_exactly(arguments, ragged_attention), TOLERANCE[case.dtype])


size = st.sampled_from([0, 1, 1, 2, 3, 5, 9, 17, 70])
cases = st.builds(
    Groups,
    sizes=st.lists(st.tuples(size, size), max_size=6).map(tuple),
    heads=st.integers(1, 2),
    width=st.sampled_from([1, 7, 16, 18, 70]),
    dtype=st.sampled_from(list(TOLERANCE)),
    index=st.sampled_from([torch.int32, torch.int64]),
    layout=st.sampled_from(LAYOUTS),
    scale=st.sampled_from([None, 0.05]),
    dropout_p=st.sampled_from([0.0, 0.3, 1.0]),
)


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
@given(case=cases)
def test_random_calls(backend, device, case):
    torch.manual_seed(0)
    assert_matches_float64(case, device)


@pytest.mark.parametrize(
    "case",
    [
        Groups(width=242, dropout_p=0.1),
        Groups(((8, 4), (8, 1)), heads=1, width=600, dtype=torch.bfloat16),
        Groups(()),
        Groups(((0, 0),) * 40 + ((2, 2),) + ((0, 0),) * 40),
    ],
    ids=["stket", "wide", "no groups", "mostly empty"],
)
def test_edge_sizes(backend, device, case):
    assert_matches_float64(case, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_tiny_groups_beside_a_large_one(device, dtype):
    sizes = [*torch.randint(5, (3000, 2)).tolist(), (300, 700)]
    assert_matches_float64(Groups(tuple(sizes), width=242, dtype=dtype, layout="packed", dropout_p=0.1), device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", "qkv")
def test_nan_stays_in_its_group(backend, device, name):
    arguments = Groups(((2, 2),) * 3).arguments(device)
    clean = evaluate(arguments, ragged_attention)
    arguments[name].data[2] = torch.nan
    spoiled, others = evaluate(arguments, ragged_attention), [0, 1, 4, 5]
    assert spoiled["out 0"][2].isnan().all()
    assert all(torch.equal(spoiled[key][others], clean[key][others]) for key in clean)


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
def test_wrong_offsets_stay_inside_the_tensors_in_triton(backend, device):
    wild = torch.tensor([-(2**40), 2**40, 1], device=device)
    for name in ("q_offsets", "k_offsets"):
        results = evaluate(Groups(((2, 2), (2, 2))).arguments(device) | {name: wild}, ragged_attention)
        assert results["out 0"].isfinite().all()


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
def test_no_host_read_and_no_new_binary_for_other_videos():
    from statm_kernels.runtime.triton_launch import binaries

    def run(sizes):
        arguments = Groups(sizes, heads=8, width=242, dropout_p=0.1).arguments("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            ragged_attention(**arguments).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run(Groups.sizes)
    compiled = len(binaries)
    for sizes in (((1, 1),), ((16, 16),) * 16, ((1, 4),) * 70_000):
        run(sizes)
    assert len(binaries) == compiled
