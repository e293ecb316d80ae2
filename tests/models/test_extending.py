"""A family that is written as docs/extending.md says gets training, checkpoints and the commands."""

import re
import sys
import types
from unittest.mock import patch

import numpy as np
import pytest

import statm_models
from statm_models.registry import FAMILIES, PRESETS
from tests.support.cli import assert_refused, statm, statm_json

pytest.importorskip("lightning")


@pytest.fixture
def _line_family(pytestconfig, monkeypatch):
    """Run the page's code, which registers its family and preset."""
    page = (pytestconfig.rootpath / "docs/extending.md").read_text(encoding="utf-8")
    module = types.ModuleType("line")
    monkeypatch.setitem(sys.modules, "line", module)
    with patch.dict(FAMILIES), patch.dict(PRESETS):
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
        with pytest.raises(ValueError, match="already a family named 'line'"):
            statm_models.register(module.LINE_FAMILY)
        yield


@pytest.mark.usefixtures("_line_family")
def test_the_pages_family_trains_saves_and_is_scored(tmp_path):
    x = np.linspace(-1, 1, 32)
    data = tmp_path / "points.npy"
    np.save(data, np.stack([x, 2 * x + 1], axis=1))
    run = statm_json("train", "line", "--data", data, "--out", tmp_path / "run", "--steps", 100)
    statm_models.save(statm_models.load(run["checkpoint"]), tmp_path / "line.safetensors")

    evaluate = "eval", tmp_path / "line.safetensors", "--data", data
    assert statm_json(*evaluate, "--option", "tolerance=0.5")["within_tolerance"] == 1
    assert statm_json(*evaluate, "--option", "tolerance=0")["within_tolerance"] == 0
    assert_refused(statm(*evaluate, "--option", "tolerance=wide"), "tolerance: input should be a valid number")
    assert_refused(statm(*evaluate, "--option", "margin=1"), "whose options are tolerance")
    assert_refused(statm(*evaluate, "--option", "data=x"), "data is not an option")
