import runpy

import pytest


@pytest.mark.parametrize("script", ["add_memory.py", "swap_predictor.py", "own_projections.py"])
def test_the_example_learns(script, pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "examples" / script, run_name="__main__")
    errors = [float(line.rpartition(" ")[2]) for line in capsys.readouterr().out.splitlines()]
    assert errors[-1] < errors[0] / 4


def test_the_ablation_prints_a_line_for_each_variant(pytestconfig, tmp_path, monkeypatch, capsys):
    arguments = ["--out", str(tmp_path), "--steps", "1", "--size", "8", "--frames", "1"]
    monkeypatch.setattr("sys.argv", ["ablation.py", *arguments])
    runpy.run_path(pytestconfig.rootpath / "examples/ablation.py", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert len(list(tmp_path.glob("*/model.safetensors"))) == 6
    assert len(lines) == 3
    assert "capacity=2" in lines[1]
    assert all(" +- " in line for line in lines)
