import runpy

import pytest


@pytest.mark.parametrize("script", ["add_memory.py", "swap_predictor.py", "own_projections.py"])
def test_the_example_learns(script, pytestconfig, capsys):
    runpy.run_path(pytestconfig.rootpath / "examples" / script, run_name="__main__")
    errors = [float(line.rpartition(" ")[2]) for line in capsys.readouterr().out.splitlines()]
    assert errors[-1] < errors[0] / 4
