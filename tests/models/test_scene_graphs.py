"""The detector, and the commands from frames or detections to scene graphs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils import prune

import statm_models
from bench.stket import example_video
from statm_models.families.stket.published_weights import stket_layout
from tests.models.commands import as_options, assert_refused, statm, statm_json
from tests.models.test_action_genome import ROOT, MakesFolder
from tests.models.test_stket import SMALL, VIDEOS, model_with_knowledge
from tests.recorded import DATA, load_case

pytest.importorskip("torchvision")
pytest.importorskip("lightning")
from statm_models.families.stket import detector as detecting
from statm_models.families.stket.glove import read_glove, start_from_glove
from statm_models.families.stket.scenes import open_split
from statm_models.families.stket.task import STKETTask

ON_FRAMES = SMALL | {"feature_dim": 2048, "union_channels": 1024, "short_side": 32}
CLIP = DATA / "videos/h264.mp4"


@pytest.fixture(scope="module")
def case():
    return load_case("stket", "detector")


@pytest.fixture(scope="module")
def detector_file(case, tmp_path_factory):
    """In the old format that PyTorch 1.1 wrote."""
    path = tmp_path_factory.mktemp("detector") / "faster_rcnn_ag.pth"
    weights = {name: torch.from_numpy(x) for name, x in case.weights.items()}
    torch.save({"model": weights, "epoch": 3, "pooling_mode": "align"}, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture
def _few_proposals(monkeypatch):
    monkeypatch.setattr(detecting, "_PROPOSED", 4)


@pytest.mark.parametrize("number", [0, 1])
@torch.no_grad()
def test_the_detector_is_the_authors(number, case, detector_file):
    detector, prefix = statm_models.load(detector_file), f"frame{number}/"
    view = detector(case.tensor(f"{prefix}image").movedim(2, 0), case.config["short_side"][number])
    found, real = detector.detect(view), case.config["real_proposals"][number]

    def assert_close(name, got, tolerance, rows=slice(None)):
        torch.testing.assert_close(got, case.tensor(prefix + name)[rows].float(), rtol=0, atol=tolerance)

    case.assert_matches("anchors", detecting.anchors(), 0)
    assert_close("feature_map", view.maps[0, ::16], 1e-3)
    assert_close("rpn_scores", detector.objectness(view)[0], 1e-4)
    assert_close("proposals", detector.propose(view), 0.02, slice(real))
    assert_close("out/boxes", found.boxes, 0.02)
    assert_close("out/detector_probs", found.probs, 1e-4)
    assert_close("out/features", found.features[:, ::8], 1e-3)
    if number == 0:
        given, pairs = (
            detector.describe(view, case.tensor("frame0/given/boxes")),
            torch.tensor([[0, 1], [0, 2], [0, 3]]),
        )
        assert_close("given/features", given.features[:, ::8], 1e-3)
        assert_close("given/detector_probs", given.probs, 1e-4)
        assert_close(
            "given/union_features", detecting.union_features(view.maps, given.boxes, pairs, view.scale)[:, ::128], 1e-3
        )


@torch.no_grad()
def test_freezing_the_detector_keeps_what_the_user_edited():
    detector = detecting.Detector().eval()
    block = detector.RCNN_base[4][0]
    for norm in (block.bn1, block.bn2, block.bn3):
        norm.running_var.uniform_(2, 4)
    prune.l1_unstructured(block.conv1, "weight", 0.5)
    block.bn2.register_forward_hook(lambda module, inputs, out: 2 * out)
    x = torch.randn(1, 64, 4, 4)
    expected = block(x)
    detector.freeze()
    assert isinstance(block.bn3, torch.nn.Identity)
    torch.testing.assert_close(block(x), expected, rtol=1e-4, atol=1e-4)


def released_state(model):
    state = {name: place.view(place.tensor).detach() for name, place in stket_layout(model).items()}
    for name in [name.removesuffix("[q]") for name in state if name.endswith("[q]")]:
        state[name] = torch.cat([state.pop(f"{name}[{part}]") for part in "qkv"])
    return state | {"a_rel_compress.bias": torch.zeros(3), "conv.2.num_batches_tracked": torch.tensor(5)}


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
    shared = ["--data", ROOT, "--detector", detector_file, "--cache", tmp_path / "cache", "--device", "cpu"]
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
    assert_refused(statm(*train, ROOT), "needs the detector's weights")
    assert_refused(statm(*train, ROOT, "--detector", "gone.pth"), "gone.pth: no such file")
    assert_refused(statm(*train, DATA), "neither Action Genome's annotations nor detections")
    shutil.copytree(ROOT / "annotations", tmp_path / "bare/annotations")
    assert_refused(statm(*train, tmp_path / "bare", "--detector", detector_file), "dumps the frames")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    assert_refused(statm(*train, ROOT, "--detector", detector_file), "choose another cache")


def test_features_follow_the_frames_content_at_the_annotated_size(detector_file, tmp_path):
    data, config = shutil.copytree(ROOT, tmp_path / "data"), statm_models.create("stket", **ON_FRAMES).config

    def opened_after(change):
        for file in data.glob("frames/BB002.mp4/*"):
            change(Image.open(ROOT / file.relative_to(data))).save(file)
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


def write_detections(folder, config, shapes, relate=lambda video, targets: targets):
    folder.mkdir(parents=True)
    for number, objects in enumerate(shapes):
        video, targets = example_video(config, objects)
        arrays = {"targets": relate(video, targets)} | video.tensors()
        np.savez(folder / f"{number}.npz", **{name: x.numpy() for name, x in arrays.items()})


def by_the_past(video, targets):
    """Each object shows one of three states. Its contact is the state of a frame ago, and its place that of two ago."""
    states = torch.randint(3, (len(targets) // 2, 2))
    video.features[video.pairs[:, 1]] = 0.1 * torch.randn(len(targets), 12) + torch.eye(12)[states.flatten()] * 3
    ago = [states[(torch.arange(len(states)) - gap).clamp(min=0)].flatten() for gap in (0, 2, 1)]
    return torch.cat([torch.eye(3)[each] for each in ago], dim=1)


def test_time_helps_where_relations_depend_on_it(tmp_path):
    settings = SMALL | {"predicates": (3, 3, 3), "not_contacting": None, "object_classes": 4, "heads": 2}
    config, recalls = statm_models.create("stket", **settings).config, []
    for split, count in (("train", 160), ("test", 20)):
        write_detections(tmp_path / "data" / split, config, [(2,) * 10] * count, by_the_past)
    for number, changes in enumerate(({}, {"tkel_layers": 0, "sta_layers": 0})):
        how = {"steps": 200, "batch_size": 4, "learning_rate": 4e-3, "held_out": 0, "device": "cpu"}
        run = statm_models.train("stket", tmp_path / "data", tmp_path / str(number), **settings | changes | how)
        recalls.append(statm_models.evaluate(run.checkpoint, tmp_path / "data")["with/R@10"])
    assert recalls[0] > 0.9 > 0.7 > recalls[1], recalls


def test_own_detections_with_empty_frames_and_videos_resume_to_the_same_bits(tmp_path):
    config = statm_models.create("stket_paper", **SMALL).config
    for split in ("train", "test"):
        write_detections(tmp_path / split, config, VIDEOS * 2)
    settings = SMALL | {"dropout": 0.1, "epochs": 3, "held_out": 0.5, "device": "cpu"}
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
    task.settings = statm_models.presets.PRESETS["stket"].settings
    assert task.rates(0, [0.5, 0.5005, 0.6, 0.1]) == [5e-6]
    assert task.rates(0, [0.5] * 20) == [1e-7]


def test_glove_vectors_start_the_embeddings(tmp_path):
    model, path = statm_models.create("stket", **SMALL), tmp_path / "glove.txt"
    path.write_bytes("person 1 2 3 4\r\n. . . 0 0 0 0\r\ncup 5 6 7 8\r\n".encode("utf-8-sig"))
    start_from_glove(model, read_glove(path, model.config))
    assert model.pairs.object_embedding.weight[[1, 11]].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert model.classifier.embedding[10].tolist() == [5, 6, 7, 8]
    path.write_text("cup 1 2\n")
    with pytest.raises(ValueError, match="line 1 must have 4"):
        read_glove(path, model.config)


@pytest.fixture
def graph(detector_file, tmp_path):
    statm_models.save(model_with_knowledge(**ON_FRAMES, window=2), tmp_path / "model.safetensors")
    return ["graph", tmp_path, CLIP, "--detector", detector_file, "--device", "cpu", "--out", tmp_path / "out"]


def test_sgdet_graphs_at_a_chosen_rate(graph, tmp_path):
    assert statm_json(*graph, "--protocol", "sgdet", "--fps", 4, "--set", "short_side=64")["frames"] == 4
    frames = json.loads((tmp_path / "out/graphs.json").read_text())["frames"]
    assert [(frame["frame"], frame["seconds"]) for frame in frames] == [(0, 0), (3, 0.25), (6, 0.5), (9, 0.75)]
    assert sorted(file.stem for file in (tmp_path / "out/frames").iterdir()) == ["000000", "000003", "000006", "000009"]
    assert any(frame["relations"] for frame in frames)
    assert all(len(frame["relations"]) == 3 * max(len(frame["objects"]) - 1, 0) for frame in frames)


def test_graphs_from_given_boxes_do_not_depend_on_chunks(graph, tmp_path, monkeypatch):
    labels = ["cup", "person", "Sofa/Couch"]
    entries = [
        {"frame": t, "box": [t, 9 * i, 50, 60], "label": labels[i]}
        for t in range(11)
        for i in range(3)
        if (t + i) % 3 or i == 1
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(entries))
    assert_refused(statm(*graph), "predcls needs the frames' boxes")
    results = []
    for frames in (64, 2):
        monkeypatch.setattr("statm_models.commands.graph._CHUNK_FRAMES", frames)
        statm_json(*graph, "--boxes", tmp_path / "boxes.json", "--out", tmp_path / str(frames))
        results.append(json.loads((tmp_path / f"{frames}/graphs.json").read_text())["frames"])
    whole, chunked = ([each["score"] for frame in result for each in frame["relations"]] for result in results)
    assert chunked == pytest.approx(whole, abs=1e-5)
    assert [each["label"] for each in results[0][2]["objects"]] == ["person", "cup/glass/bottle", "sofa/couch"]
    spatial = statm_models.create("stket", **SMALL).config.predicate_labels[3:9]
    assert all((each["object"] == 0) == (each["predicate"] in spatial) for each in results[0][2]["relations"])
    statm_models.save(model_with_knowledge(**ON_FRAMES, protocol="sgcls"), tmp_path / "model.safetensors")
    assert statm_json(*graph, "--boxes", tmp_path / "boxes.json", "--fps", 2)["frames"] == 2


def test_a_folder_of_frames_takes_no_rate(graph):
    graph[2] = ROOT / "frames/AA004.mp4"
    assert_refused(statm(*graph, "--protocol", "sgdet", "--fps", 2), "fps has no effect")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"label": "unicorn"}, "needs a label from"),
        ({"label": "cup"}, "exactly one person"),
        ({"box": [0, 0, 0.5, 0.5]}, "in pixels"),
        ({"box": [1, 2]}, "boxes.json: 0.box"),
        ({"box": [500, 300, 900, 1000]}, "lies outside"),
        ({"frame": 12}, "ends at frame 11"),
    ],
)
def test_bad_boxes_get_one_line(entry, cause, graph, tmp_path, monkeypatch):
    monkeypatch.setattr(detecting.Detector, "forward", None)
    (tmp_path / "boxes.json").write_text(json.dumps([{"frame": 0, "box": [0, 0, 9, 9], "label": "person"} | entry]))
    assert_refused(statm(*graph, "--boxes", tmp_path / "boxes.json"), cause)
    assert not (tmp_path / "out").exists()
