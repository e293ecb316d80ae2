"""Which settings a model or a run ends up with, and which are refused."""

import dataclasses
import json
import shutil

import pytest
import torch

import statm_models
from statm_models.registry import PRESETS
from tests.data.release import write as release
from tests.support.recorded import DATA
from tests.support.runs import SHAPES, TOY, train
from tests.support.small_models import SMALL_SAVI

CHECKPOINTS = release.HERE / "checkpoints"


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("steve", {"capacity": 3}),
        ("statm_steve", {"capacity": 3, "temporal": None}),
        ("savi_clevrer", {"heads": 2}),
        ("savi_clevrer", {"capacity": 3}),
        ("slotformer", {"decoder_dim": 8, "size": None}),
        ("aloe", {"stride": 2, "frames": 1}),
        ("stket", {"window": 2, "sta_layers": 0}),
    ],
    ids=str,
)
def test_a_config_field_with_no_effect_is_refused(preset, overrides, tmp_path):
    cause = f"{next(iter(overrides))}=. would have no effect"
    with pytest.raises(ValueError, match=cause):
        statm_models.create(preset, **overrides)
    with pytest.raises(ValueError, match=cause):
        statm_models.train(preset, DATA / "clevrer", tmp_path, **overrides)


@pytest.mark.parametrize(
    ("preset", "data", "overrides"),
    [
        ("statm_savi_small", SHAPES, {"epochs": 2, "steps": 3}),
        ("steve", SHAPES, {"validation_clips": 3, "validation_share": 0}),
        ("savi_clevrer", SHAPES, {"prior_variance": 0.5, "kl_weight": 0}),
        ("slotformer", "builtin:collisions", {"image_weight": 2}),
        ("slotformer", "builtin:collisions", {"stride": 3}),
        ("slotformer", "builtin:collisions", {"slots": "folder"}),
    ],
    ids=str,
)
def test_a_training_setting_with_no_effect_is_refused(preset, data, overrides, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(overrides))}=.* would have no effect"):
        statm_models.train(preset, data, tmp_path, **overrides)


def test_a_whole_config_may_be_repeated():
    config = PRESETS["savi_clevrer"].config
    assert statm_models.create("savi_clevrer", **dataclasses.asdict(config)).config == config


def test_trained_weights_refuse_overrides_that_do_nothing_or_do_harm(tmp_path):
    with pytest.raises(ValueError, match=r"stket\.safetensors: match_iou=0\.5 would have no effect"):
        statm_models.load(CHECKPOINTS / "stket.safetensors", match_iou=0.5)
    with pytest.raises(ValueError, match="object classifier"):
        statm_models.train("stket", tmp_path, tmp_path, weights=CHECKPOINTS / "stket.safetensors", protocol="sgcls")


def test_an_override_may_need_the_datas_defaults(tmp_path):
    run = train(tmp_path, data=DATA / "videos/h264.mp4", anchor=0.5, steps=1)
    assert statm_models.load(run.checkpoint).config.anchor == 0.5


def test_starting_weights_bring_their_config(tmp_path, caplog):
    start = statm_models.create("statm_savi_small", **SMALL_SAVI, fusion="st", temporal="as", iterations=2)
    statm_models.save(start, tmp_path / "start.safetensors")
    how = {"weights": tmp_path / "start.safetensors", "steps": 1, "batch_size": 1, "learning_rate": 1e-9, "capacity": 3}
    run = statm_models.train("statm_savi_small", SHAPES, tmp_path / "run", **how)
    model = statm_models.load(run.checkpoint)
    assert model.config == dataclasses.replace(start.config, capacity=3)
    torch.testing.assert_close(model.state_dict(), start.state_dict())
    assert "fusion='st'" in caplog.text
    how["weights"].unlink()
    assert statm_models.train("statm_savi_small", SHAPES, tmp_path / "run", **how).loss is None
    with pytest.raises(ValueError, match="another model: Aloe"):
        statm_models.train("statm_savi_small", SHAPES, tmp_path / "other", weights=CHECKPOINTS / "aloe.safetensors")


def test_a_run_keeps_its_settings_when_its_preset_changes(tmp_path, monkeypatch, caplog):
    unbroken = train(tmp_path, checkpoint_every=2)
    for name in ("model", "checkpoint-0000004"):
        (tmp_path / f"{name}.safetensors").unlink()
    preset = PRESETS["statm_savi_small"]
    changed = preset._replace(config=dataclasses.replace(preset.config, iterations=3))
    monkeypatch.setitem(PRESETS, "statm_savi_small", changed)
    assert train(tmp_path).loss == unbroken.loss
    assert "iterations=1" in caplog.text
    with pytest.raises(FileExistsError, match="whose iterations is 1 and not 3"):
        train(tmp_path, iterations=3)


def test_an_ablation_is_not_handed_back_as_the_baseline(tmp_path):
    train(tmp_path, steps=1, fusion="st")
    with pytest.raises(FileExistsError, match=r"whose fusion is 'st' and not 't\+s'"):
        train(tmp_path, steps=1)


def test_a_run_that_saved_nothing_leaves_its_folder_free(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("statm_models.families.savi.task.SAViTask.loss", lambda *_: torch.empty(10**15))
        with pytest.raises(RuntimeError, match="allocate"):
            train(tmp_path)
    train(tmp_path, batch_size=TOY["batch_size"] // 2, steps=1)
    assert json.loads((tmp_path / "run.json").read_text())["batch_size"] == TOY["batch_size"] // 2


def test_a_run_is_tied_to_its_datas_content_and_not_to_its_place(tmp_path):
    pytest.importorskip("av")
    root = shutil.copytree(DATA / "clevrer", tmp_path / "clevrer")
    train(tmp_path / "run", data=DATA / "clevrer", steps=1)
    assert train(tmp_path / "run", data=root, steps=1).loss is None
    shutil.copy(next(root.rglob("video_10000.mp4")), next(root.rglob("video_00001.mp4")))
    with pytest.raises(FileExistsError, match="whose content is"):
        train(tmp_path / "run", data=root, steps=1)
