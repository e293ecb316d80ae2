"""Bad calls are refused by name, and calls beyond the kernels reach the reference."""

import subprocess
import sys

import pytest
import torch

from statm_kernels import FallbackWarning, time_space_attention, use_backend
from tests.support.compare import assert_agree, evaluate, evaluate_exactly
from tests.support.time_space_cases import SPACE, TIME, Case

FRAME = (2, 7, 2, 32)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q_time": torch.zeros(2, 7, 64)}, ValueError, r"q_time must have shape \[B, N, H, E\], got \[2, 7, 64\]"),
        ({"keys": torch.zeros(2, 7, 5, 2, 32)}, ValueError, r"keys must have shape \[B=2, L, N=7, H=2, E=32\]"),
        ({"values": torch.zeros(2, 4, 7, 2, 32)}, ValueError, r"values must have shape \[B=2, L=5, "),
        ({"v": torch.zeros(1, 7, 2, 32)}, ValueError, r"v must have shape \[B=2"),
        ({"k": torch.zeros(FRAME).half()}, TypeError, "k is torch.float16, but q_time is torch.float32"),
        ({"k": torch.zeros(FRAME).long()}, TypeError, "k must be torch.float32"),
        ({"k": torch.zeros(FRAME).numpy()}, TypeError, "k must be a tensor, got ndarray"),
        ({"k": torch.zeros(FRAME, device="meta")}, ValueError, "k is on meta, but q_time is on cpu"),
        ({"k": None}, ValueError, "k is None, but q, k, v go together"),
        (dict.fromkeys(TIME + SPACE), ValueError, "pass q_time"),
        (dict.fromkeys(SPACE) | {"separate": True}, ValueError, "separate=True needs both"),
        (dict.fromkeys(TIME) | {"count": 3}, ValueError, "count describes the memory"),
        ({"count": torch.ones(2)}, TypeError, "count must be torch.int64"),
        ({"count": torch.ones(3).long()}, ValueError, r"count must have shape \[B=2\]"),
        ({"count": -1}, ValueError, "count must not be negative"),
        ({"count": [1, 2]}, TypeError, "count.* must be a tensor, got list"),
        ({"slot_mask": torch.ones(2, 7)}, TypeError, "slot_mask must be torch.bool"),
        ({"age_keys": torch.zeros(4, 2, 32)}, ValueError, r"age_keys must have shape \[L=5"),
        ({"temporal": "CS"}, ValueError, "temporal must be one of 'cs', 'as'"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must lie between 0 and 1"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must lie between 0 and 1"),
        ({"scale": torch.tensor(0.5)}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments_are_named(change, kind, message):
    arguments = Case().arguments("cpu")
    time_space_attention(**arguments)  # a remembered good call must not let the bad one through
    with pytest.raises(kind, match=message):
        time_space_attention(**arguments | change)


@pytest.mark.parametrize(
    ("case", "cause"),
    [(Case(dtype=torch.float64), "float64"), (Case(slots=65), "64 slots"), (Case(width=257), "head_dim of up to 256")],
)
def test_beyond_the_kernels(case, cause):
    arguments = case.arguments("cpu")
    with pytest.warns(FallbackWarning, match=cause) as caught:
        results = [evaluate(arguments), evaluate(case.arguments("cpu") | {"separate": True})]
    assert len(caught) == 1
    assert_agree(results[0], evaluate_exactly(arguments), 1e-5)
    for name in ("cpp", "triton"):
        with use_backend(name), pytest.raises(NotImplementedError, match=cause):
            time_space_attention(**arguments)


@pytest.mark.parametrize(("missing", "warnings"), [("triton", 0), ("statm_kernels._cpu", 1)])
def test_a_step_trains_with_a_part_missing(missing, warnings, pytestconfig):
    script = f"""
import sys
sys.modules[{missing!r}] = None
import torch, statm_kernels
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
block = statm_kernels.STATM()
block.sequence(torch.randn(2, 3, 5, 128)).square().sum().backward()
assert all(parameter.grad.isfinite().all() for parameter in block.parameters())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("the C++ kernels are not built") == warnings
