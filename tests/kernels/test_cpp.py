"""What is particular to the C++ kernels: instruction sets, threads, and their own argument checks."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import DataLoader

from statm_kernels import STATM, time_space_attention, use_backend
from tests.support.blocks import (
    ODD_SIZES,
    assert_inference_matches,
    assert_training_matches,
    run_steps,
    scrambled_block,
)
from tests.support.compare import assert_agree, evaluate, gradients
from tests.support.image_cases import assert_group_norm_matches_float64, assert_readout_matches_float64, convolutions
from tests.support.ragged_cases import assert_ragged_attention_matches_float64, ragged_cases
from tests.support.slot_cases import (
    assert_fused_round_matches_float64,
    assert_slot_attention_matches_float64,
    slot_cases,
)
from tests.support.time_space_cases import AGES, SPACE, Case, assert_matches_float64, time_space_cases

# A GPU check runs from a bare checkout. Where the build is expected, the other tests fail without it.
_cpu = pytest.importorskip("statm_kernels._cpu")
_BLOCK = STATM(capacity=3)


@pytest.fixture
def instruction_set(instruction_set):
    """Insist on our kernels, since by default the portable build leaves matmuls and convolutions to torch."""
    with use_backend("cpp"):
        yield instruction_set


@settings(max_examples=60)
@given(case=time_space_cases())
def test_random_calls_on_each_instruction_set(instruction_set, case):
    torch.manual_seed(0)
    assert_matches_float64(case, "cpu")


@pytest.mark.parametrize(("width", "layout"), [(64, "dense"), (80, "packed"), (72, "dense"), (64, "odd offset")])
def test_ring_gradients_that_are_larger_than_a_cache(instruction_set, width, layout):
    sizes = {"batch": 3, "length": 130, "slots": 11, "heads": 4, "width": width}
    assert_matches_float64(Case(**sizes, counts=(200, 0, 77), ages=AGES, layout=layout), "cpu")


@settings(max_examples=40)
@given(case=slot_cases)
def test_slot_attention_on_each_instruction_set(instruction_set, case):
    torch.manual_seed(0)
    assert_slot_attention_matches_float64(case.arguments("cpu"))


@settings(max_examples=40)
@given(case=ragged_cases)
def test_ragged_attention_on_each_instruction_set(instruction_set, case):
    torch.manual_seed(0)
    assert_ragged_attention_matches_float64(case, "cpu")


@settings(max_examples=25)
@given(case=convolutions)
@pytest.mark.private_api
def test_convolutions_on_each_instruction_set(instruction_set, case):
    torch.manual_seed(0)
    case.assert_matches_float64()


def test_the_group_norm_on_each_instruction_set(instruction_set):
    assert_group_norm_matches_float64(channels=21, groups=3, side=5, with_residual=True, order=1)


def test_the_readout_on_each_instruction_set(instruction_set):
    assert_readout_matches_float64(images=2, positions=1100, width=21, outputs=5, dtype=torch.float32, device="cpu")


def test_the_slot_attention_layer_on_each_instruction_set(instruction_set):
    assert_fused_round_matches_float64(batch=30, dim=21, input_dim=7, qkv_dim=70)


@pytest.mark.parametrize("sizes", [ODD_SIZES, {"dim": 70, "heads": 2, "qkv_dim": 64, "mlp_dim": 210}])
def test_the_block_on_each_instruction_set(instruction_set, sizes):
    block = scrambled_block("cpu", **sizes, capacity=3)
    clip = torch.randn(13, 4, 5, sizes["dim"])
    assert_inference_matches(block, clip, 1e-5)
    assert_training_matches(block, clip, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_rounds_as_torch_does(instruction_set, dtype):
    """With one slot and one frame, the op adds its two values."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 1, 1, 64)
    zeros = torch.zeros_like(every)
    for other in (zeros, every.flip(0), every.roll(1, -1), every.roll(70, 0)):
        got = time_space_attention(zeros, zeros[:, None], every[:, None], zeros, zeros, other)
        torch.testing.assert_close(got, every + other, atol=0, rtol=0, equal_nan=True)


def _assert_agree_on_any_threads(call, tolerance):
    previous = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 8):
            torch.set_num_threads(threads)
            results.append(call())
    finally:
        torch.set_num_threads(previous)
    for result in results[1:]:
        assert_agree(result, results[0], tolerance)


@pytest.mark.parametrize(
    ("batch", "length", "slots"), [(1, 24, 11), (1, 9, 11), (3, 24, 11), (3, 9, 11), (50, 24, 11), (1, 600, 2)]
)
@pytest.mark.parametrize("temporal", ["cs", "as"])
def test_the_thread_count_changes_no_bit(batch, length, slots, temporal):
    case = Case(batch, length, slots, heads=5, width=48, temporal=temporal, dropout_p=0.1, ages=("age_keys",))
    arguments = case.arguments("cpu")
    _assert_agree_on_any_threads(lambda: evaluate(arguments), 0)


@pytest.mark.parametrize("slots", [3, 23])
def test_threads_share_one_samples_training_step(slots):
    block = STATM(qkv_dim=256, capacity=12)
    clip = torch.randn(1, 14, slots, 128, requires_grad=True)
    _assert_agree_on_any_threads(lambda: gradients(run_steps(block, clip)[0], block, clip), 1e-5)


def _train_and_roll_out(seed):
    block = copy.deepcopy(_BLOCK)
    clip = torch.randn(16, 4, 11, 128, generator=torch.Generator().manual_seed(seed))
    block.rollout(clip, 3).square().sum().backward()
    with torch.no_grad():
        return torch.cat([block.rollout(clip, 3).flatten(), block.mlp[0].weight.grad.flatten()])


def test_python_threads_share_the_block():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(_train_and_roll_out, range(12)))
    for seed, result in enumerate(results):
        assert torch.equal(result, _train_and_roll_out(seed))


@torch.no_grad()
def _roll_out(clip):
    return _BLOCK.rollout(clip, 3)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_run_the_kernels_after_their_parent_has_started_threads():
    previous = torch.get_num_threads()
    clips = list(torch.randn(4, 16, 4, 11, 128))
    torch.set_num_threads(2)
    try:
        expected = list(map(_roll_out, clips))
        loader = DataLoader(
            clips, batch_size=None, num_workers=2, collate_fn=_roll_out, timeout=60, multiprocessing_context="fork"
        )
        torch.testing.assert_close(list(loader), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(previous)


def test_torchs_variable_limits_the_instruction_set(pytestconfig):
    code = "from statm_kernels import _cpu; print(_cpu.instruction_set())"
    limited = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=limited, cwd=pytestconfig.rootpath)
    assert printed == b"portable\n"


_COUNT_NEW_THREADS = """
import os, torch
from statm_kernels import _cpu
a, out = torch.empty(256, 256), torch.empty(256, 256)
before = len(os.listdir("/proc/self/task"))
_cpu.matmul((a, a, None, out), False, False, False, False, 3)
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_has_openmp_says_whether_the_kernels_start_threads(pytestconfig):
    printed = subprocess.check_output([sys.executable, "-c", _COUNT_NEW_THREADS], cwd=pytestconfig.rootpath)
    assert int(printed) == (2 if _cpu.HAS_OPENMP else 0)


def test_python_threads_share_the_op():
    calls = [Case(batch=batch).arguments("cpu") for batch in range(1, 9)] * 5
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(evaluate, calls))
    for arguments, result in zip(calls, results, strict=True):
        assert_agree(result, evaluate(arguments), 0)


# The tensors of `time_space_forward`, in order.
_TIME_SPACE_TENSORS = [
    "q_time",
    "keys",
    "values",
    "q",
    "k",
    "v",
    "age_keys",
    "age_values",
    "count",
    "slot_mask",
    "seed",
    "out",
]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("k", torch.zeros(2, 6, 2, 32), "k has the wrong shape"),
        ("k", torch.zeros(2, 7, 2, 32).half(), "k has the wrong dtype"),
        ("k", torch.zeros(2, 7, 2, 64)[..., ::2], "k must have a last stride of 1"),
        ("v", None, "v is missing"),
        ("v", [1.0], "v is not a tensor"),
        ("slot_mask", torch.zeros(2, 7), "slot_mask has the wrong dtype"),
        ("out", torch.zeros(1, 7, 2, 32), "out has the wrong shape"),
    ],
)
def test_the_module_checks_what_it_is_given(name, tensor, message):
    arguments = Case(branches=SPACE).arguments("cpu")
    tensors = dict.fromkeys(_TIME_SPACE_TENSORS) | {key: arguments[key] for key in SPACE}
    tensors["out"] = torch.empty(2, 7, 2, 32)
    tensors[name] = tensor
    with pytest.raises(ValueError, match=message):
        _cpu.time_space_forward(tuple(tensors.values()), False, 1.0, 0, 1.0, False, 0, 1)
