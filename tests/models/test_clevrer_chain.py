"""From videos to answers at toy size, through the commands."""

import json
import shutil

import numpy as np
import pytest
import torch

import statm_models
from tests.models.commands import as_options, assert_refused, statm, statm_json
from tests.models.test_recorded_prediction import CLEVRER

pytest.importorskip("lightning")
pytest.importorskip("av")
from statm_models.storage.slot_store import SlotStore

EXTRACTOR = {"size": 16, "slots": 3, "dim": 8, "cnn_dim": 4, "feature_dim": 8, "slot_mlp_dim": 8, "decoder_dim": 4}
DYNAMICS = {"dim": 8, "heads": 2, "mlp_dim": 8, "layers": 1}
ALOE = {"embedding_dim": 2, "heads": 2, "mlp_dim": 16, "layers": 1, "answer_dim": 16, "dropout": 0}


def train(preset, out, *arguments, **settings):
    options = as_options({"steps": 2, "batch_size": 2} | settings)
    return statm_json("train", preset, "--data", CLEVRER, "--out", out, "--device", "cpu", *arguments, *options)[
        "checkpoint"
    ]


def test_the_whole_chain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "--data", CLEVRER
    extractor = train("statm_savi_clevrer", "extractor", **EXTRACTOR)
    assert statm_json("eval", extractor, *data, "--frames", 9).keys() > {"mse", "fg_ari", "fg_miou"}
    stored = statm_json("extract", extractor, *data, "--out", "slots")
    assert (stored["videos"], stored["shape"]) == ({"train": 2, "validation": 1, "test": 1}, [128, 3, 8])

    dynamics = train("statm_dynamics", "dynamics", "--slots", "slots", **DYNAMICS)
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

    aloe = train("aloe", "aloe", "--slots", "longer", **ALOE, steps=150, batch_size=9, learning_rate=0.02)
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

    other = train("savi_clevrer", "other", **EXTRACTOR, steps=1)
    assert_refused(statm("predict", dynamics, video, "--extractor", other), "another extractor")
    assert_refused(statm("extract", other, *data, "--out", "slots"), "holds other slots")
    assert_refused(statm("extract", aloe, *data, "--out", "more"), "a tracker takes data")
    assert_refused(statm("train", "slotformer", *data), "need slots")


@pytest.fixture
def extractor(tmp_path):
    statm_models.save(statm_models.create("savi_clevrer", **EXTRACTOR), tmp_path / "extractor.safetensors")
    return tmp_path / "extractor.safetensors"


def test_an_interrupted_extraction_resumes_to_the_same_slots(extractor, tmp_path, monkeypatch):
    def extract(name, batch_size):
        statm_models.extract(extractor, tmp_path / name, data=CLEVRER, splits=["train"], batch_size=batch_size)
        return np.load(tmp_path / name / "train.npy")

    write, written = SlotStore.write, []

    def write_once(store, split, found):
        written.extend(found)
        if written == [0, 1]:
            raise KeyboardInterrupt
        write(store, split, found)

    whole = extract("whole", 2)
    monkeypatch.setattr(SlotStore, "write", write_once)
    with pytest.raises(KeyboardInterrupt):
        extract("broken", 1)
    with pytest.raises(ValueError, match="interrupted"):
        SlotStore(tmp_path / "broken").rows("train")
    assert extract("broken", 1) == pytest.approx(whole, abs=1e-4)
    assert written == [0, 1, 1]


def test_folders_may_have_any_name_and_a_broken_video_is_reported_and_skipped(extractor, tmp_path):
    root = shutil.copytree(CLEVRER, tmp_path / "my data", ignore=shutil.ignore_patterns("test*"))
    (root / "videos/validation").rename(root / "video_val")
    (root / "questions/validation.json").rename(root / "val.json")
    next(root.rglob("video_00000.mp4")).write_bytes(b"not a video")
    result = statm("extract", extractor, "--data", root, "--out", tmp_path / "slots")
    assert "1 train, 1 validation videos; 1 skipped" in result.stdout
    assert "video_00000.mp4: not a readable video" in result.stderr
    questions = root / "questions/train.json"
    questions.write_text(questions.read_text().replace("How many", "How numerous", 1))
    result = statm("train", "aloe", "--data", root, "--slots", tmp_path / "slots", "--out", tmp_path / "run")
    assert_refused(result, "train.json: scene 0, question 0: the word 'numerous'")


def test_lpips_is_zero_for_equal_frames_and_sees_past_the_range(monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    from statm_models.metrics.frames import lpips_scorer

    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: torch.nn.ModuleDict({"features": layers}))
    frames = torch.rand(1, 3, 32, 32).round()
    same, beyond = lpips_scorer(torch.device("cpu"))(frames.repeat(2, 1, 1, 1), torch.cat([frames, 3 * frames]))
    assert same == 0 < beyond


def test_dynamics_learn_the_built_in_collisions(tmp_path):
    data, sizes = "builtin:collisions", DYNAMICS | {"dim": 16, "dropout": 0, "horizon": 2, "learning_rate": 0.01}
    errors = [
        statm_models.evaluate(
            statm_models.train("statm_dynamics", data, tmp_path / str(steps), **sizes, steps=steps).checkpoint,
            data,
            horizon=2,
        )
        for steps in (1, 100)
    ]
    assert errors[1]["slot_mse"] < errors[0]["slot_mse"] / 5
    assert errors[1]["constant_velocity_mse_after_collision"] > errors[1]["constant_velocity_mse"] > 0
