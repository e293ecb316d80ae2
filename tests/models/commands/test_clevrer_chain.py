"""From videos to answers at toy size, through the commands."""

import json

import numpy as np
import pytest
import torch

import statm_models
from tests.support.cli import as_options, assert_refused, statm, statm_json
from tests.support.recorded import CLEVRER
from tests.support.small_models import SMALL_ALOE, SMALL_DYNAMICS, SMALL_EXTRACTOR

pytest.importorskip("lightning")
pytest.importorskip("av")
from statm_models.storage.slot_store import SlotStore


def train(preset, out, *arguments, **settings):
    options = as_options({"steps": 2, "batch_size": 2} | settings)
    return statm_json("train", preset, "--data", CLEVRER, "--out", out, "--device", "cpu", *arguments, *options)[
        "checkpoint"
    ]


def test_the_whole_chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "--data", CLEVRER
    extractor = train("statm_savi_clevrer", "extractor", **SMALL_EXTRACTOR)
    assert statm_json("eval", extractor, *data, "--frames", 9).keys() > {"mse", "fg_ari", "fg_miou"}
    stored = statm_json("extract", extractor, *data, "--out", "slots")
    assert (stored["videos"], stored["shape"]) == ({"train": 2, "validation": 1, "test": 1}, [128, 3, 8])

    dynamics = train("statm_dynamics", "dynamics", "--slots", "slots", **SMALL_DYNAMICS)
    model, eyes = statm_models.load(dynamics), statm_models.load(extractor)
    torch.testing.assert_close(model.decoder.state_dict(), eyes.decoder.state_dict(), rtol=0, atol=0)
    scores = statm_json("eval", dynamics, *data, "--slots", "slots", "--plot", "steps.png")
    assert [len(scores["by_step"][name]) for name in ("psnr", "ssim", "fg_ari", "fg_miou")] == [42] * 4
    clip = SlotStore("slots").read("validation", 0, slice(7, 102, 2))[None]
    assert scores["slot_mse"] == pytest.approx(
        (model.rollout(clip[:, :6], 42) - clip[:, 6:]).square().mean().item(), rel=1e-4
    )
    assert (tmp_path / "steps.png").stat().st_size
    video = next(CLEVRER.rglob("video_10000.mp4"))
    shown = statm_json("predict", dynamics, video, "--extractor", "slots", "--start", 100, "--horizon", 12)
    assert len(shown["psnr_by_step"]) == 8
    assert statm_models.read_video(shown["video"]).shape == (18, 3, 256, 3 * 384)

    assert statm_json("extract", dynamics, "--slots", "slots", "--out", "longer")["shape"] == [160, 3, 8]
    observed, longer = (torch.tensor(np.load(f"{name}/test.npy")) for name in ("slots", "longer"))
    torch.testing.assert_close(longer, torch.cat([observed, model.extension(observed, 32)], 1))

    aloe = train("aloe", "aloe", "--slots", "longer", **SMALL_ALOE, steps=150, batch_size=9, learning_rate=0.02)
    assert statm_json("eval", aloe, *data, "--slots", "longer", "--split", "train")["descriptive/per_question"] >= 0.5
    assert statm_json("eval", aloe, *data, "--slots", "longer")["questions"] == 9
    test = "eval", aloe, *data, "--slots", "longer", "--split", "test"
    assert_refused(statm(*test), "no answers")
    assert statm_json(*test, "--submission", "answers.json")["average"] is None
    (scene,), (asked,) = (
        json.loads(file.read_text()) for file in (tmp_path / "answers.json", CLEVRER / "questions/test.json")
    )
    assert (scene["scene_index"], len(scene["questions"])) == (15_000, 9)
    answers, reader = {each["question_id"]: each for each in scene["questions"]}, statm_models.load(aloe)
    for question in asked["questions"]:
        slots, choices = (
            (longer if question["question_type"] == "predictive" else observed)[0],
            question.get("choices", []),
        )
        given = answers[question["question_id"]]
        expected = [each["answer"] == "correct" for each in given["choices"]] if choices else given["answer"]
        assert reader.answer(slots, question["question"], [each["choice"] for each in choices]) == expected

    other = train("savi_clevrer", "other", **SMALL_EXTRACTOR, steps=1)
    assert_refused(statm("predict", dynamics, video, "--extractor", other), "another extractor")
    assert_refused(statm("extract", other, *data, "--out", "slots"), "holds other slots")
    assert_refused(statm("extract", aloe, *data, "--out", "more"), "a tracker takes data")
    assert_refused(statm("train", "slotformer", *data), "need slots")
