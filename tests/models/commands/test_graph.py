import json

import pytest

import statm_models
from tests.support.cli import assert_refused, statm, statm_json
from tests.support.recorded import ACTION_GENOME, DATA
from tests.support.small_models import SMALL_STKET
from tests.support.stket import ON_FRAMES, model_with_knowledge

pytest.importorskip("torchvision")
pytest.importorskip("lightning")
from statm_models.families.stket import detector as detecting

CLIP = DATA / "videos/h264.mp4"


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
    spatial = statm_models.create("stket", **SMALL_STKET).config.predicate_labels[3:9]
    assert all((each["object"] == 0) == (each["predicate"] in spatial) for each in results[0][2]["relations"])
    statm_models.save(model_with_knowledge(**ON_FRAMES, protocol="sgcls"), tmp_path / "model.safetensors")
    assert statm_json(*graph, "--boxes", tmp_path / "boxes.json", "--fps", 2)["frames"] == 2


def test_a_folder_of_frames_takes_no_rate(graph):
    graph[2] = ACTION_GENOME / "frames/AA004.mp4"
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
