"""The benchmarks run, resume and compare like with like. No test here judges a time."""

import json
import subprocess
import sys

import pytest
import torch

from bench import streaming
from bench.suites import SUITES
from statm_kernels.runtime.precision import PRECISIONS
from statm_models.registry import FAMILIES

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        (name, case)
        for name in ("block", "slot_attention", "ragged", "decoder", "model")
        for case in SUITES[name].cases(CPU, "toy")
    ],
)
def test_layer_rivals_compute_what_the_layers_do(suite, case, monkeypatch):
    # Every rival gets the same grad_output.
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.arange(x.numel()).view(x.shape).sin())
    results = {name: call() for name, call in SUITES[suite].contest(case, CPU, False).calls.items()}
    ours = results.pop("ours")
    for theirs in results.values():
        torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU this is the real, long check")
def test_gpu_check_fails_without_a_gpu(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "bench.gpu_check", "--out", tmp_path]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "finds no CUDA GPU" in result.stderr


def test_gpu_check_runs_at_toy_size(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "bench.gpu_check", "--rehearse", "--out", tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    (out,) = tmp_path.iterdir()
    summary = json.loads((out / "summary.json").read_text())
    assert summary["passed"] == dict.fromkeys(["table3", "benchmarks"], True)
    assert summary["machine"]["torch"] == torch.__version__
    assert all((out / f"{name}.{kind}").stat().st_size for name in SUITES for kind in ("jsonl", "md", "png"))


@pytest.mark.parametrize("suite", SUITES)
def test_a_full_sweep_on_a_gpu_has_each_precision(suite):
    assert {case["dtype"] for case in SUITES[suite].cases(torch.device("cuda"), "full")} >= set(PRECISIONS)


@pytest.mark.parametrize("size", ["toy", "short"])
def test_every_family_has_a_training_step(size):
    covered = {case["family"] for case in SUITES["families"].cases(CPU, size)}
    assert covered == FAMILIES.keys() - {"discovery", "savi"}
    assert any(case["work"] == "training" for case in SUITES["model"].cases(CPU, size))


def test_streaming_reports_each_tenth():
    assert len(streaming.stream(30, 1, CPU)) == 10
