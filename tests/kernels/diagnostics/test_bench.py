"""`python -m statm_kernels bench` writes its tables, resumes, and refuses bad input. No test here judges a time."""

import csv
import json
import sys
from functools import partial

import pytest
import torch

from statm_kernels.__main__ import main
from statm_kernels.diagnostics.bench import formats, harness, measure, report
from statm_kernels.diagnostics.bench.suite import Contest
from statm_kernels.diagnostics.bench.suites import SUITES

CPU = torch.device("cpu")


def toy_rows(path, **changes):
    suite = SUITES["time_space"]
    jobs = [measure.Job(suite.contest, case, path) for case in suite.cases(CPU, "toy")]
    return dict(harness.run(harness.Sweep(jobs, CPU, compiled=False, size="toy")._replace(**changes)))[path]


def test_own_shapes_give_tables_with_memory_and_versions_and_need_no_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    sizes = ["--batch", "2", "3", "--slots", "5", "--memory", "2", "--head-dim", "8", "--dtype", "bfloat16"]
    assert (
        main(
            ["bench", "time_space", "--size", "toy", "--no-compile", "--device", "cpu", *sizes, "--out", str(tmp_path)]
        )
        == 0
    )
    assert "torch.compile was not among the rivals" in capsys.readouterr().out
    assert {file.suffix for file in tmp_path.iterdir()} == {".jsonl", ".md", ".csv", ".tex"}
    records = list(csv.DictReader((tmp_path / "time_space.csv").read_text().splitlines()))
    found = {(line["batch"], line["slots"], line["width"], line["dtype"], line["form"]) for line in records}
    assert found == {(batch, "5", "8", "bfloat16", form) for batch in "23" for form in ("ours", "einsum", "sdpa")}
    assert all(float(line["microseconds"]) > 0 and line["torch"] == torch.__version__ for line in records)
    # The output alone is [2, 5, 4, 8] in bfloat16.
    assert int(records[0]["peak_bytes"]) >= 2 * 5 * 4 * 8 * 2
    assert all(torch.__version__ in (tmp_path / f"time_space.{kind}").read_text() for kind in ("md", "tex"))


def test_quick_writes_a_suites_tables_and_plot(tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "ragged", "--quick", "--batch", "1", "--device", "cpu", "--out", str(tmp_path)]) == 0
    assert {file.suffix for file in tmp_path.iterdir()} == {".jsonl", ".md", ".csv", ".tex", ".png"}


@pytest.mark.parametrize("name", SUITES)
def test_every_size_that_a_suite_offers_is_one_of_its_cases(name):
    suite = SUITES[name]
    assert all(set(suite.sizes.values()) <= case.keys() for case in suite.cases(CPU, "quick"))
    assert "batch" in suite.sizes


@pytest.mark.parametrize("work", ["step", "rollout", "loop", "sequence"])
def test_the_blocks_rivals_follow_the_users_sizes(work, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.arange(x.numel()).view(x.shape).sin())
    case = next(case for case in SUITES["block"].cases(CPU, "toy") if case["work"] == work)
    calls = SUITES["block"].contest(case | {"dim": 24, "heads": 2, "memory": 3}, CPU, False).calls
    ours = calls.pop("ours")()
    for call in calls.values():
        torch.testing.assert_close(call(), ours, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["attention"], "no suite is named 'attention'"),
        (["time_space", "--positions", "9"], "--positions is not a size of time_space"),
        (["--batch", "0"], "positive integer"),
        (["--device", "tpu"], "device"),
        (["--device", "cpu", "--dtype", "tf32"], "not 'tf32'"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments, "--out", str(tmp_path / "out")])
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("content", ["notes\n", '{"loss": 1}\n'])
def test_another_file_is_left_as_it_is(content, tmp_path):
    path = tmp_path / "time_space.jsonl"
    path.write_text(content)
    with pytest.raises(ValueError, match="choose another folder"):
        toy_rows(path)
    assert path.read_text() == content


def test_a_sweep_carries_on_past_failures_and_resumes(tmp_path):
    path = tmp_path / "time_space.jsonl"
    failed = toy_rows(path, seconds=0)
    assert ["TimeoutError" in row["error"] for row in failed] == [True, True]
    assert "Failed" in report.write(failed, ("dtype",), path)
    first = toy_rows(path)
    path.write_text(path.read_text()[:-20])  # killed while writing the last row
    second = toy_rows(path)
    assert second[0] == json.loads(json.dumps(first[0]))
    assert [row["case"] for row in harness.read_rows(path) if "error" not in row] == [row["case"] for row in first]
    with pytest.raises(ValueError, match="another machine, version or set of rivals"):
        toy_rows(path, compiled=True)


@pytest.mark.parametrize(("dtype", "expected"), [("float32", "ieee"), ("tf32", "tf32"), ("bfloat16", "ieee")])
def test_every_form_runs_in_the_cases_precision(dtype, expected, monkeypatch, tmp_path):
    seen = set()

    def contest(case, device, compiled):
        def call(name):
            flags = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
            seen.add((name, case["dtype"], *flags))

        return Contest({name: partial(call, name) for name in ("ours", "rival")})

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    measure.warm_up(measure.Job(contest, {"dtype": dtype}, tmp_path), CPU, compiled=False)
    tensors = dtype.replace("tf32", "float32")
    assert seen == {(name, tensors, expected, expected) for name in ("ours", "rival")}


def test_the_suites_share_a_limited_time(tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(harness, "measure", lambda job, *_: measured.append(job.path.name) or {})
    cases = [{"dtype": "float32", "batch": batch} for batch in (1, 2)]
    jobs = [measure.Job(None, case, tmp_path / name) for name in "ab" for case in cases]
    list(harness.run(harness.Sweep(jobs, CPU, compiled=False, seconds=1000, size="quick")))
    assert measured == list("abab")


def test_text_in_a_table_stays_text():
    lines = [{"GPU": r"a|b <i> 5% _x_ \input{y}"}, {"µs": 1}]
    assert r"a\|b \<i>" in formats.as_markdown(lines)
    latex = formats.as_latex(lines, caption="R&D")
    assert r"5\% \_x\_ \textbackslash{}input\{y\} &  \\" in latex
    assert r"\caption{R\&D}" in latex
    assert latex.isascii()
