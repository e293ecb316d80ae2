"""When our CPU kernels stand in for torch's own ops."""

import pytest
import torch

from statm_kernels import STATMDynamics, use_backend
from statm_kernels.ops.convolution.op import conv, doubling_conv
from statm_kernels.ops.dynamics_rollout.op import RolloutOp
from statm_kernels.ops.linear import linear
from statm_kernels.runtime import compat

_cpu = pytest.importorskip("statm_kernels._cpu")
pytestmark = pytest.mark.skipif(not compat.PRIVATE_API, reason="the public path leaves these ops to torch")

OPS = {
    "linear": (linear, (3, 5, 16), (8, 16)),
    "conv": (conv, (2, 16, 8, 8), (16, 16, 3, 3)),
    "doubling_conv": (doubling_conv, (2, 16, 8, 8), (16, 16, 5, 5)),
}


def runs_kernel(name):
    op, *shapes = OPS[name]
    out = op(*(torch.randn(shape, requires_grad=True) for shape in shapes))
    return out.grad_fn.name() in ("CpuLinearBackward", "WinogradConvBackward")


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("has_openmp", [False, True])
@pytest.mark.parametrize("instructions", ["portable", "avx2", "avx512"])
def test_by_default_the_kernels_need_vectors_and_threads(monkeypatch, name, has_openmp, instructions):
    monkeypatch.setattr(_cpu, "HAS_OPENMP", has_openmp)
    monkeypatch.setattr(_cpu, "instruction_set", lambda: instructions)
    assert runs_kernel(name) == (has_openmp and instructions != "portable")


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("backend_name", ["reference", "triton", "cpp"])
def test_a_named_backend_runs_its_kernel_or_else_the_reference(monkeypatch, name, backend_name):
    monkeypatch.setattr(_cpu, "HAS_OPENMP", False)
    with use_backend(backend_name):
        assert runs_kernel(name) == (backend_name == "cpp")


@pytest.mark.parametrize("ages", [False, True])
@pytest.mark.parametrize("has_openmp", [False, True])
def test_the_rollout_and_its_reference_are_the_layers(monkeypatch, ages, has_openmp):
    monkeypatch.setattr(_cpu, "HAS_OPENMP", has_openmp)
    if not has_openmp:
        monkeypatch.setattr(_cpu, "matmul", lambda *_: pytest.fail("our matmul ran without OpenMP"))
    model = STATMDynamics(slot_dim=6, dim=16, heads=2, mlp_dim=24, layers=2, capacity=3, ages=ages).eval()
    clip = torch.randn(2, 2, 5, 6)
    calls = []
    run = RolloutOp.__call__
    monkeypatch.setattr(RolloutOp, "__call__", lambda *arguments: calls.append(arguments) or run(*arguments))
    with torch.no_grad():
        got = model.rollout(clip, 4)
        with use_backend("reference"):
            expected = model.rollout(clip, 4)
            (arguments,) = calls
            torch.testing.assert_close(run(*arguments), [expected])
    torch.testing.assert_close(got, expected)


def test_saved_tensor_hooks_may_change_the_layout():
    x = torch.randn(4, 6, requires_grad=True)
    weight = torch.randn(3, 6, requires_grad=True)
    expected = torch.autograd.grad((x @ weight.T).relu().sum(), (x, weight))
    with use_backend("cpp"), torch.autograd.graph.saved_tensors_hooks(lambda t: t.T.contiguous(), lambda t: t.T):
        out = linear(x, weight, relu=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (x, weight)), expected)
