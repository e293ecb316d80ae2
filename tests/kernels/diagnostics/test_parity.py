"""`check --all` covers every public op and layer, and fails a wrong one."""

import json

import pytest
import torch

import statm_kernels
from statm_kernels.__main__ import main
from statm_kernels.diagnostics import parity
from statm_kernels.ops.ragged import cpp_backend

CPU = torch.device("cpu")


def only(monkeypatch, *names):
    monkeypatch.setattr(parity, "SUBJECTS", {name: parity.SUBJECTS[name] for name in names})


def test_every_public_op_and_layer_passes_in_every_dtype(capsys):
    state = torch.get_rng_state()
    assert main(["check", "--all", "--device", "cpu", "--json"]) == 0
    assert torch.equal(state, torch.get_rng_state())
    rows = json.loads(capsys.readouterr().out)["parity"]
    public = {name: getattr(statm_kernels, name) for name in statm_kernels.__all__}
    computing = {name for name, x in public.items() if ".layers." in x.__module__ or ".ops." in x.__module__}
    computing = {name for name in computing if name[0].isupper() or name.endswith("attention")}
    assert {(row["name"], row["dtype"]) for row in rows} >= {
        (name, dtype) for name in computing - {"STATMDynamics"} for dtype in ("float32", "float16", "bfloat16")
    }
    assert all(0 < row["outputs"]["pytorch"] < 0.1 for row in rows)


@pytest.mark.private_api
@pytest.mark.parametrize("name", parity.SUBJECTS)
def test_each_call_takes_the_path_that_it_is_meant_to_check(name):
    subject = parity.SUBJECTS[name]
    layer = subject.layer and subject.layer()
    inputs = [torch.randn(shape) for shape in subject.shapes]
    layers = statm_kernels.explain(lambda: parity._run(subject, layer, inputs, CPU, torch.float32)).layers
    expected = {"a CPU fuses only rollouts without gradients and dropout"} if name == "STATMDynamics.rollout" else set()
    assert layers
    assert {reason for each in layers for reason in each.reasons} == expected


@pytest.mark.parametrize("spoil", [lambda grad: grad.mul_(1.001), lambda grad: grad[0, 0, 0].fill_(torch.nan)])
def test_a_wrong_gradient_fails(spoil, monkeypatch, capsys):
    backward = cpp_backend.Kernels.backward

    def wrong(self, inputs, saved, grad_outputs, grad_inputs):
        backward(self, inputs, saved, grad_outputs, grad_inputs)
        spoil(grad_inputs[1])

    monkeypatch.setattr(cpp_backend.Kernels, "backward", wrong)
    only(monkeypatch, "ragged_attention", "slot_attention")
    assert main(["check", "--all", "--device", "cpu", "--dtype", "float32"]) == 1
    printed = capsys.readouterr().out
    assert "1 of 2 FAILED" in printed
    assert "FAILED" in next(line for line in printed.splitlines() if "ragged_attention" in line)


def test_all_refuses_a_size(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--all", "--slots", "3"])
    assert "--slots is unused" in capsys.readouterr().err


@pytest.mark.gpu
def test_parity_on_a_gpu(monkeypatch):
    only(monkeypatch, "time_space_attention", "MLPDecoder")
    assert [result.passed for result in parity.check_all(torch.device("cuda"), ["tf32"])] == [True, True]
