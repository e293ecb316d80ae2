"""The parts of `ops/mlp_mixture`. tests/kernels/layers/test_mlp_decoder.py checks the whole."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from statm_kernels import use_backend
from statm_kernels.ops.mlp_mixture import chunks
from statm_kernels.ops.mlp_mixture.folded import fold
from statm_kernels.ops.mlp_mixture.op import mlp_mixture
from tests.support.compare import error

pytest.importorskip("statm_kernels._cpu")

from statm_kernels.ops.mlp_mixture.cpp_matmuls import sparse_matmul


@settings(max_examples=40)
@given(
    rows=st.sampled_from([1, 5, 17, 300]),
    inner=st.sampled_from([1, 15, 64, 65, 200, 2100]),
    columns=st.sampled_from([1, 31, 128, 150]),
    density=st.sampled_from([0, 0.5, 1]),
    flags=st.fixed_dictionaries(dict.fromkeys(["transposed", "bias", "relu", "gate", "accumulate"], st.booleans())),
)
def test_the_sparse_matmul_equals_a_dense_one(instruction_set, rows, inner, columns, density, flags):
    torch.manual_seed(0)
    a = torch.randn(rows, inner) * (torch.rand(rows, inner) < density)
    b = torch.randn(inner, columns)
    bias = torch.randn(columns)
    gate = torch.randn(rows, columns).relu()
    start = torch.randn(rows, columns)

    expected = a.double() @ b.double() + flags["bias"] * bias + flags["accumulate"] * start
    expected = expected * (gate > 0) if flags["gate"] else expected
    expected = expected.relu() if flags["relu"] else expected
    got = sparse_matmul(
        a.T.contiguous() if flags["transposed"] else a,
        b,
        a_transposed=flags["transposed"],
        bias=bias if flags["bias"] else None,
        relu=flags["relu"],
        gate=gate if flags["gate"] else None,
        accumulate_into=start if flags["accumulate"] else None,
    )
    assert error(got, expected) < 1e-5


def test_the_sparse_matmul_does_not_take_nan_for_zero(instruction_set):
    a = torch.zeros(3, 70)
    a[1, 66] = torch.nan
    got = sparse_matmul(a, torch.ones(70, 5), relu=True)
    assert got.isnan().all(dim=1).tolist() == [False, True, False]


def test_the_sparse_matmul_gives_the_same_bits_on_any_number_of_threads():
    a = torch.randn(700, 130).relu()
    b = torch.randn(130, 140)
    previous = torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(sparse_matmul(a, b))
    torch.set_num_threads(previous)
    assert torch.equal(*results)


def folded_on_meta(frames, slots, patches, widths):
    """A call that is not on the CPU, and so is cut as a GPU's is."""
    with torch.device("meta"):
        weights = [torch.empty(outputs, inputs) for inputs, outputs in pairwise(widths)]
        return fold(
            torch.empty(frames, slots, widths[0]), torch.empty(patches, widths[0]), weights, [None] * len(weights)
        )


@given(frames=st.integers(1, 300), patches=st.integers(1, 1400), keeps_hidden=st.booleans())
def test_chunks_cover_each_patch_once(frames, patches, keeps_hidden):
    covered = torch.zeros(frames, patches)
    for chunk in chunks.split(folded_on_meta(frames, 11, patches, (64, 2048, 2048, 385)), keeps_hidden):
        assert covered[chunk.frames, chunk.patches].numel() > 0
        assert covered[chunk.frames, chunk.patches].is_contiguous()
        covered[chunk.frames, chunk.patches] += 1
    assert (covered == 1).all()


def test_a_gpu_takes_few_chunks_at_the_published_batch_size():
    folded = folded_on_meta(256, 11, 576, (64, 1024, 1024, 1024, 385))
    assert len(chunks.split(folded, keeps_hidden=True)) == 1
    assert len(chunks.split(folded, keeps_hidden=False)) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_folding_saves_arithmetic(device):
    leaf = partial(torch.randn, device=device, requires_grad=True)
    weights = [leaf(outputs, inputs) for inputs, outputs in pairwise([4, 64, 64, 64, 25])]

    def flops():
        with FlopCounterMode(display=False) as counter:
            mlp_mixture(leaf(2, 11, 4), leaf(32, 4), weights, [None] * 4)[1].sum().backward()
        return counter.get_total_flops()

    assert flops() < 0.87 * use_backend("reference")(flops)()


def test_the_op_takes_layers_without_biases():
    weights = [torch.randn(7, 4), torch.randn(6, 7), torch.randn(4, 6)]
    arguments = (torch.randn(2, 3, 4), torch.randn(5, 4), weights, [None, torch.randn(6), None])
    with use_backend("reference"):
        expected = mlp_mixture(*arguments)
    torch.testing.assert_close(mlp_mixture(*arguments), expected, rtol=1e-4, atol=1e-4)
