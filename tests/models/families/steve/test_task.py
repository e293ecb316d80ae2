from itertools import pairwise

import pytest
import torch

import statm_models
from statm_models import create
from statm_models.registry import PRESETS
from tests.support.cli import as_options, statm_json
from tests.support.recorded import DATA
from tests.support.small_models import SMALL_STEVE


def test_it_trains_in_two_stages_evaluates_and_segments(movi, tmp_path):
    pytest.importorskip("lightning")
    settings = as_options(SMALL_STEVE | {"size": 16, "batch_size": 2, "dvae_steps": 3, "steps": 4, "warmup_steps": 1})
    run = statm_json(
        "train", "statm_steve", "--data", movi, "--out", tmp_path / "run", "--checkpoint-every", 3, *settings
    )
    torch.manual_seed(0)
    stages = [create("statm_steve", **SMALL_STEVE | {"size": 16}).state_dict()]
    stages += [statm_models.load(tmp_path / f"run/checkpoint-000000{step}.safetensors").state_dict() for step in (3, 4)]
    changed = [
        {name.split(".")[0] for name, x in a.items() if not torch.equal(x, b[name])} for a, b in pairwise(stages)
    ]
    assert changed == [{"dvae"}, {"initial_slots", "encoder", "corrector", "predictor", "to_context", "decoder"}]
    scores = statm_json("eval", run["checkpoint"], "--data", movi)
    assert (scores["videos"], "4 clips" in scores["protocol"]["frames"]) == (2, True)
    assert statm_json("segment", run["checkpoint"], DATA / "videos/h264.mp4", "--out", tmp_path / "out")["slots"] == 5


def test_the_schedules():
    pytest.importorskip("lightning")
    from statm_models.families.steve.task import STEVETask, temperature

    task = STEVETask.__new__(STEVETask)
    task.settings = PRESETS["steve"].settings
    assert task.learning_rates(0, []) == pytest.approx([1e-4 / 30_000, 3e-4, 3e-4 / 30_000])
    assert task.learning_rates(250_000, []) == pytest.approx([5e-5, 3e-4, 1.5e-4])
    assert [temperature(step, 30_000) for step in (0, 15_000, 90_000)] == pytest.approx([1, 0.55, 0.1])
