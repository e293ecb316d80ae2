"""The launcher of Triton's kernels."""

import os

import numpy as np
import pytest
import torch

from statm_kernels import FallbackWarning, ragged_attention, slot_attention, time_space_attention, use_backend
from statm_kernels.ops.readout import rectified_readout
from statm_kernels.runtime import backend

triton = pytest.importorskip("triton")
triton_launch = pytest.importorskip("statm_kernels.runtime.triton_launch")


def attend(head_dim, **options):
    """On the GPU, and on the reference. Each test has its own `head_dim`, and so its own binary."""
    q, k, v = torch.randn(3, 2, 5, 2, head_dim, device="cuda")
    got = time_space_attention(None, None, None, q, k, v, **options)
    with use_backend("reference"):
        return got, time_space_attention(None, None, None, q, k, v, **options)


def test_compiling_touches_only_its_own_variables(monkeypatch):
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    monkeypatch.delenv("DISABLE_MMA_V5", raising=False)
    before = dict(os.environ)
    with monkeypatch.context() as patch:
        removed = []
        patch.setattr(os, "unsetenv", lambda name, unset=os.unsetenv: (removed.append(os.fsdecode(name)), unset(name)))
        with triton_launch._without_warpgroup_matmuls():
            assert dict(os.environ) == before | {"DISABLE_MMA_V3": "1", "DISABLE_MMA_V5": "1"}
    assert removed == ["DISABLE_MMA_V5"]
    assert dict(os.environ) == before


def test_numpy_scalars_choose_the_binary_of_pythons():
    class Settings:
        width = 16

    launch = triton_launch.Launch(None, 1, [torch.float32], [], [np.float64(1), np.float32(1), np.int64(1)], Settings())
    assert launch.variant().scalars == (float, float, int)


@pytest.mark.gpu
def test_numpy_options():
    for number in (np.float64, float):
        got, _ = attend(18, scale=number(0.3), dropout_p=number(1.0))
        assert not got.any()
        torch.testing.assert_close(*attend(18, scale=number(0.3)))


@pytest.mark.gpu
@pytest.mark.private_api
def test_a_failed_load_is_tried_again(monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(triton.runtime.driver.active.utils, "load_binary", out_of_memory)
        with pytest.raises(RuntimeError, match="out of memory"):
            attend(22)
    torch.testing.assert_close(*attend(22))


def test_without_a_c_compiler_the_reference_runs(monkeypatch):
    class Driver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime, "driver", Driver())
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(backend, "_unavailable_reason", backend._unavailable_reason.__wrapped__)
    with pytest.warns(FallbackWarning, match="C compiler"):
        assert backend.select_backend(torch.device("cuda")) == "reference"
    with use_backend("triton"), pytest.raises(NotImplementedError, match="C compiler"):
        backend.select_backend(torch.device("cuda"))


def _one_of_each(name):
    """Every size that a kernel takes as a scalar is 1, which Triton's own launcher turns into a constant."""

    def leaves(*shapes):
        return [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]

    if name == "time_space":
        frame, ring = (1, 1, 1, 16), (1, 1, 1, 1, 16)
        *tensors, ages = leaves(frame, ring, ring, frame, frame, frame, (1, 1, 16))
        return lambda *each: time_space_attention(*each[:-1], age_keys=each[-1]), [*tensors, ages]
    if name == "slot":
        return slot_attention, leaves((1, 2, 16), (1, 1, 16))
    if name == "ragged":
        offsets = torch.tensor([0, 1], device="cuda")
        return lambda *qkv: ragged_attention(*qkv, offsets, offsets), leaves(*[(1, 1, 16)] * 3)
    return rectified_readout, leaves((1, 1, 16), (16,), (1, 16), (1,))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["readout", "ragged", "slot", "time_space"])
def test_tritons_own_launcher_runs_every_op(monkeypatch, name):
    monkeypatch.setattr(triton_launch, "_LAUNCHES_DIRECTLY", False)
    op, leaves = _one_of_each(name)

    def results():
        out = op(*leaves)
        return out, torch.autograd.grad(out.square().sum(), leaves)

    got = results()
    with use_backend("reference"):
        torch.testing.assert_close(got, results(), rtol=1e-4, atol=1e-4)
