import statistics

import pytest
import torch

import statm_models
from tests.support.cli import assert_refused, statm, statm_json
from tests.support.small_models import save_small_savi

pytest.importorskip("safetensors")
from statm_models.data.movi import MOVi


@pytest.mark.parametrize(
    ("options", "frames", "capacity"),
    [
        ((), slice(24), 6),
        (("--frames", 6, "--capacity", 2), slice(6), 2),
        (("--skip-first", "--capacity", "all"), slice(1, 24), None),
    ],
)
def test_scores_are_the_mean_over_every_video(options, frames, capacity, movi, tmp_path):
    path, videos = save_small_savi(tmp_path / "a.safetensors"), MOVi(movi, "train")
    result = statm_json(
        "eval", path, "--data", movi, "--split", "train", "--batch-size", 3, "--device", "cpu", *options
    )
    clips = [videos.read(index, 24, {"boxes", "labels"}).resized(16) for index in range(4)]
    video, boxes, true = (torch.stack([getattr(clip, name) for clip in clips]) for name in ("video", "boxes", "labels"))
    labels = true[:, frames], statm_models.load(path, capacity=capacity)(video, boxes[:, 0]).masks.argmax(2)[:, frames]
    expected = {
        "videos": 4,
        "ari": statm_models.ari(*labels).mean().item(),
        "fg_ari": statm_models.fg_ari(*labels).mean().item(),
        "miou": statm_models.miou(*labels, hinted=boxes[:, 0].any(2)).mean().item(),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert result["protocol"]["capacity"] == (capacity or "unlimited")
    assert result["protocol"]["frames"].startswith(f"{(frames.start or 0) + 1} to {frames.stop}")


@pytest.mark.parametrize("first_slots", ["masks", "gaussian"])
def test_several_checkpoints_give_a_mean_and_its_error(first_slots, movi, tmp_path):
    paths = [save_small_savi(tmp_path / f"{number}.safetensors", first_slots=first_slots) for number in range(3)]
    alone = [statm_models.evaluate(path, movi, frames=2)["miou"] for path in paths]
    result = statm_models.evaluate(paths, movi, frames=2)
    assert [each["miou"] for each in result["each"]] == alone
    assert result["miou"] == pytest.approx(statistics.mean(alone))
    assert result["standard_error"]["miou"] == pytest.approx(statistics.stdev(alone) / 3**0.5)
    text = statm("eval", *paths, "--data", movi, "--frames", 2).stdout
    assert f"miou: {result['miou']:.4g} +- " in text
    assert "movi_a validation, 2 videos" in text


def test_bad_arguments_get_one_line(movi, tmp_path):
    path = save_small_savi(tmp_path / "a.safetensors")
    for arguments, cause in [
        ([tmp_path / "gone"], "gone: no such file"),
        ([tmp_path], "holds no checkpoint"),
        ([__file__], "is not a checkpoint"),
        ([path, "--split", "test"], "its splits are: train, validation"),
        ([path, "--frames", 25], "frames must be one of 1 to 24"),
        ([path, "--frames", 1, "--skip-first"], "frames must be one of 2 to 24"),
        ([path, "--set", "dim=8"], "must have shape"),
        ([path, "--data", tmp_path], "no MOVi shards"),
    ]:
        assert_refused(statm("eval", "--data", movi, *arguments), cause)


def test_different_models_are_never_averaged(tmp_path, movi):
    paths = [save_small_savi(tmp_path / f"{fusion}.safetensors", fusion=fusion) for fusion in ("t+s", "none")]
    variants = statm_models.evaluate(paths, movi, frames=2)["variants"]
    assert list(variants) == ["fusion=t+s", "fusion=none"]
    assert list(variants.values()) == [statm_models.evaluate(path, movi, frames=2) for path in paths]


def test_built_in_scenes_are_drawn_to_the_length_that_is_asked_for():
    model = statm_models.create("statm_savi_tiny", size=8)
    scores = statm_models.evaluate(model, "builtin:shapes", frames=25, batch_size=250)
    assert scores["protocol"]["frames"].startswith("1 to 25,")
