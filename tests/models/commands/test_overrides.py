"""Every command takes `overrides=`, and `train` and `segment` also take them as keywords."""

import pytest

import statm_models
from tests.support.cli import assert_refused, statm


def test_the_mapping_and_the_keywords_add_up(tmp_path):
    run = statm_models.train("statm_savi_tiny", "builtin:shapes", tmp_path, overrides={"size": 16}, steps=1)
    assert (run.steps, statm_models.load(run.checkpoint).config.size) == (1, 16)


def test_a_setting_given_both_ways_is_refused(tmp_path):
    with pytest.raises(ValueError, match="steps is given twice"):
        statm_models.train("statm_savi_tiny", "builtin:shapes", tmp_path, overrides={"steps": 2}, steps=1)


@pytest.mark.parametrize("name", ["path", "kind", "device", "overrides"])
def test_a_setting_is_never_taken_for_an_argument(name, tmp_path):
    file = tmp_path / "model.safetensors"
    statm_models.save(statm_models.create("statm_savi_tiny", size=16), file)
    assert_refused(statm("segment", file, "clip.mp4", "--set", f"{name}=1"), f"has no setting '{name}'")
    assert_refused(statm("eval", file, "--data", "builtin:shapes", "--set", f"{name}=1"), f"has no setting '{name}'")
