"""The benchmarks run, resume and compare like with like. No test here judges a time."""

import json
import math
import subprocess
import sys
from functools import partial

import pytest
import torch

from bench import harness, report, streaming
from bench.suite import Contest, Suite
from bench.suites import SUITES
from statm_kernels.runtime.precision import PRECISIONS
from statm_models.registry import FAMILIES

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("suite", "case"),
    [
        (name, case)
        for name in ("block", "slot_attention", "ragged", "model")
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
    assert summary["passed"] == dict.fromkeys(["table3", *SUITES], True)
    assert summary["machine"]["torch"] == torch.__version__
    assert all((out / f"{name}.{kind}").stat().st_size for name in SUITES for kind in ("jsonl", "md", "png"))


def test_a_sweep_carries_on_past_failures_and_resumes(tmp_path):
    path = tmp_path / "time_space.jsonl"
    failed = harness.run("time_space", CPU, "toy", path, compiled=False, seconds=0)
    assert ["TimeoutError" in row["error"] for row in failed] == [True, True]
    assert "Failed" in report.write(failed, ("dtype",), path)
    first = harness.run("time_space", CPU, "toy", path, compiled=False)
    path.write_text(path.read_text()[:-20])  # killed while writing the last row
    second = harness.run("time_space", CPU, "toy", path, compiled=False)
    assert second[0] == json.loads(json.dumps(first[0]))
    assert [row["case"] for row in harness.read_rows(path) if "error" not in row] == [row["case"] for row in first]
    with pytest.raises(ValueError, match="another machine, version or set of rivals"):
        harness.run("time_space", CPU, "toy", path, compiled=True)


@pytest.mark.parametrize(("dtype", "expected"), [("float32", "ieee"), ("tf32", "tf32"), ("bfloat16", "ieee")])
def test_every_form_runs_in_the_cases_precision(dtype, expected, monkeypatch):
    seen = set()

    def contest(case, device, compiled):
        def call(name):
            flags = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
            seen.add((name, case["dtype"], *flags))

        return Contest({name: partial(call, name) for name in ("ours", "rival")})

    monkeypatch.setitem(SUITES, "spy", Suite(lambda *_: [], contest, groups=()))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    harness._attempt("spy", {"dtype": dtype}, CPU, False, math.inf, timed=False)
    tensors = dtype.replace("tf32", "float32")
    assert seen == {(name, tensors, expected, expected) for name in ("ours", "rival")}


@pytest.mark.parametrize("suite", SUITES)
def test_a_full_sweep_on_a_gpu_has_each_precision(suite):
    assert {case["dtype"] for case in SUITES[suite].cases(torch.device("cuda"), "full")} >= set(PRECISIONS)


@pytest.mark.parametrize("size", ["toy", "short"])
def test_every_family_has_a_training_step(size):
    covered = {case["family"] for case in SUITES["families"].cases(CPU, size)}
    assert covered == FAMILIES.keys() - {"savi"}
    assert any(case["work"] == "training" for case in SUITES["model"].cases(CPU, size))


def test_streaming_reports_each_tenth():
    assert len(streaming.stream(30, 1, CPU)) == 10
