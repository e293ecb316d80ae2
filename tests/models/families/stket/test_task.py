"""Training and evaluating STKET, from frames or from detections."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import statm_models
from bench.stket import example_video
from statm_models.registry import PRESETS
from tests.support.cli import as_options, assert_refused, statm, statm_json
from tests.support.pickles import MakesFolder
from tests.support.recorded import ACTION_GENOME, DATA
from tests.support.small_models import SMALL_STKET
from tests.support.stket import ON_FRAMES, PAIRS_PER_FRAME, model_with_knowledge, released_state, write_detections

pytest.importorskip("torchvision")
pytest.importorskip("lightning")
from statm_models.families.stket import detector as detecting
from statm_models.families.stket.glove import read_glove, start_from_glove
from statm_models.families.stket.scenes import open_split
from statm_models.families.stket.task import STKETTask

CLIP = DATA / "videos/h264.mp4"


def test_a_checkpoint_of_the_released_trainer_opens_strictly(tmp_path):
    model, path = (
        model_with_knowledge(window=3, skel_layers=1, tkel_layers=3, dropout=0.1).eval(),
        tmp_path / "model_9.tar",
    )
    state, (video, _) = released_state(model), example_video(model.config)
    torch.save({"state_dict": state}, path)
    with pytest.warns(UserWarning, match="does not record .*contact_threshold=0.8"):
        loaded = statm_models.load(path)
    assert loaded.config == model.config
    assert torch.equal(loaded(video).scores, model(video).scores)
    with pytest.raises(ValueError, match="predcls does not train"):
        statm_models.load(path, protocol="sgcls")
    model.classifier.norm.running_mean += 1
    torch.save({"state_dict": released_state(model)}, path)
    settings = {"protocol": "sgcls", "spatial_knowledge": True, "temporal_knowledge": True, "contact_threshold": 0.7}
    assert statm_models.load(path, **settings).config == replace(model.config, **settings)
    for content, cause in [
        ({"state_dict": state | {"extra": torch.ones(1)}}, "1 unexpected"),
        ({"state_dict": {"subj_fc.weight": torch.ones(1)}}, "such as STTran"),
        ({"model": {"RCNN_base.0.weight": torch.ones(1)}}, "do not fit this Detector"),
        ({"model": {"weight": torch.ones(1)}}, "no model that we know"),
        ({"state_dict": MakesFolder(tmp_path / "made")}, "more than tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=f"model_9.tar: .*{cause}"):
            statm_models.load(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.usefixtures("_few_proposals")
@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_action_genome_trains_and_evaluates_from_a_cache(protocol, detector_file, tmp_path, monkeypatch):
    shared = ["--data", ACTION_GENOME, "--detector", detector_file, "--cache", tmp_path / "cache", "--device", "cpu"]
    train = ["train", "stket", "--protocol", protocol, *as_options(ON_FRAMES | {"epochs": 2}), *shared]
    result = statm(*train, "--out", tmp_path / "run")
    assert result.exit_code == 0, result.output
    assert result.stderr.startswith("statm: detector features of 3 videos will take about")
    stated = sum(
        float(line.split("about ")[1].split()[0]) for line in result.stderr.splitlines() if "will take" in line
    )
    spent = sum(file.stat().st_size for file in (tmp_path / "cache").iterdir()) / 1e9
    assert spent < stated if protocol == "sgdet" else spent == pytest.approx(stated, rel=0.05)
    scores = statm_json("eval", tmp_path / "run", *shared)
    assert (scores["videos"], scores["frames"]) == ((2, 8) if protocol == "predcls" else (1, 5))
    assert (scores["no/R@100"] > 0.9) == (protocol == "predcls")
    assert list(scores["by_predicate"]["semi/R@20"])[:2] == ["looking_at", "not_looking_at"]

    monkeypatch.setattr(detecting.Detector, "forward", None)
    assert statm_json("eval", tmp_path / "run", *shared) == scores
    assert statm_json(*train, "--out", tmp_path / "again", "--seed", 1)["step"] == 6


def test_action_genomes_mistakes_get_one_line(detector_file, tmp_path, monkeypatch):
    train = ["train", "stket", "--out", tmp_path / "run", *as_options(ON_FRAMES), "--data"]
    assert_refused(statm(*train, ACTION_GENOME), "needs the detector's weights")
    assert_refused(statm(*train, ACTION_GENOME, "--detector", "gone.pth"), "gone.pth: no such file")
    assert_refused(statm(*train, DATA), "neither Action Genome's annotations nor detections")
    shutil.copytree(ACTION_GENOME / "annotations", tmp_path / "bare/annotations")
    assert_refused(statm(*train, tmp_path / "bare", "--detector", detector_file), "dumps the frames")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    assert_refused(statm(*train, ACTION_GENOME, "--detector", detector_file), "choose another cache")


def test_features_follow_the_frames_content_at_the_annotated_size(detector_file, tmp_path):
    data, config = shutil.copytree(ACTION_GENOME, tmp_path / "data"), statm_models.create("stket", **ON_FRAMES).config

    def opened_after(change):
        for file in data.glob("frames/BB002.mp4/*"):
            change(Image.open(ACTION_GENOME / file.relative_to(data))).save(file)
        return open_split(data, "test", config, detector_file, tmp_path / "cache", "cpu")

    def features_after(change):
        split = opened_after(change)
        split.files([1], training=False)
        return split.scene(1).detections.features, split.content(), split.fingerprint

    original, content, fingerprint = features_after(lambda image: image)
    mirrored, other_content, same_fingerprint = features_after(lambda image: image.transpose(Image.FLIP_LEFT_RIGHT))
    doubled, *_ = features_after(lambda image: image.resize((540, 960), Image.NEAREST))
    assert other_content != content
    assert same_fingerprint == fingerprint
    assert (doubled - original).norm() < 0.1 * (mirrored - original).norm()
    with pytest.raises(ValueError, match="is 480x480, but its boxes are of a 270x480 frame"):
        opened_after(lambda image: image.resize((480, 480)))


def by_the_past(video, targets):
    """Each object shows one of three states. Its contact is the state of a frame ago, and its place that of two ago."""
    states = torch.randint(3, (len(targets) // 2, 2))
    video.features[video.pairs[:, 1]] = 0.1 * torch.randn(len(targets), 12) + torch.eye(12)[states.flatten()] * 3
    ago = [states[(torch.arange(len(states)) - gap).clamp(min=0)].flatten() for gap in (0, 2, 1)]
    return torch.cat([torch.eye(3)[each] for each in ago], dim=1)


def test_time_helps_where_relations_depend_on_it(tmp_path):
    settings = SMALL_STKET | {"predicates": (3, 3, 3), "not_contacting": None, "object_classes": 4, "heads": 2}
    config, recalls = statm_models.create("stket", **settings).config, []
    for split, count in (("train", 160), ("test", 20)):
        write_detections(tmp_path / "data" / split, config, [(2,) * 10] * count, by_the_past)
    for number, changes in enumerate(({}, {"tkel_layers": 0, "sta_layers": 0})):
        how = {"steps": 200, "batch_size": 4, "learning_rate": 4e-3, "held_out": 0, "device": "cpu"}
        run = statm_models.train("stket", tmp_path / "data", tmp_path / str(number), **settings | changes | how)
        recalls.append(statm_models.evaluate(run.checkpoint, tmp_path / "data")["with/R@10"])
    assert recalls[0] > 0.9 > 0.7 > recalls[1], recalls


def test_own_detections_with_empty_frames_and_videos_resume_to_the_same_bits(tmp_path):
    config = statm_models.create("stket_paper", **SMALL_STKET).config
    for split in ("train", "test"):
        write_detections(tmp_path / split, config, PAIRS_PER_FRAME * 2)
    settings = SMALL_STKET | {"dropout": 0.1, "epochs": 3, "held_out": 0.5, "device": "cpu"}
    run = statm_models.train("stket_paper", tmp_path, tmp_path / "run", **settings)
    last = run.folder / "checkpoint-0000015.safetensors"
    unbroken = last.read_bytes()
    last.unlink()
    statm_models.train("stket_paper", tmp_path, tmp_path / "run", **settings)
    assert last.read_bytes() == unbroken
    assert "not_looking_at" in statm("eval", run.folder, "--data", tmp_path).stdout
    assert_refused(statm("eval", run.folder, "--data", tmp_path, "--frames", 3), "frames does not apply to this model")
    assert_refused(statm("segment", run.folder, CLIP, "--out", tmp_path / "out"), "a checkpoint of another model")
    np.savez(tmp_path / "test/0.npz", features=np.array([MakesFolder(tmp_path / "made")]))
    assert_refused(statm("eval", run.folder, "--data", tmp_path), "0.npz: not readable as detections")


def test_the_rate_halves_after_each_epoch_without_a_gain():
    task = STKETTask.__new__(STKETTask)
    task.settings = PRESETS["stket"].settings
    assert task.learning_rates(0, [0.5, 0.5005, 0.6, 0.1]) == [5e-6]
    assert task.learning_rates(0, [0.5] * 20) == [1e-7]


def test_glove_vectors_start_the_embeddings(tmp_path):
    model, path = statm_models.create("stket", **SMALL_STKET), tmp_path / "glove.txt"
    path.write_bytes("person 1 2 3 4\r\n. . . 0 0 0 0\r\ncup 5 6 7 8\r\n".encode("utf-8-sig"))
    start_from_glove(model, read_glove(path, model.config))
    assert model.pairs.object_embedding.weight[[1, 11]].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert model.classifier.embedding[10].tolist() == [5, 6, 7, 8]
    path.write_text("cup 1 2\n")
    with pytest.raises(ValueError, match="line 1 must have 4"):
        read_glove(path, model.config)
