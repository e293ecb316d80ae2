"""Users' files of detections: what they may leave out, and that their faults are named before the work starts."""

from dataclasses import replace

import numpy as np
import pytest

import statm_models
from bench.stket import example_video
from statm_models.families.stket.config import STKETConfig
from tests.support.small_models import SMALL_STKET

pytest.importorskip("lightning")
from statm_models.families.stket.scenes import open_split

CONFIG = STKETConfig(**SMALL_STKET)
TRUE = ("boxes", "box_frame", "labels", "pairs")


def arrays(objects=(3, 2)):
    video, targets = example_video(CONFIG, objects)
    return {name: x.numpy() for name, x in video.tensors().items()} | {"targets": targets.numpy()}


def with_truth(video):
    return video | {f"true_{name}": video[name] for name in TRUE}


def write(folder, videos):
    folder.mkdir(exist_ok=True)
    for number, video in enumerate(videos):
        np.savez(folder / f"{number}.npz", **{name: x for name, x in video.items() if x is not None})


def evaluate(data, protocol, **options):
    return statm_models.evaluate(statm_models.create("stket", **SMALL_STKET, protocol=protocol), data, **options)


def train(data, **settings):
    return statm_models.train("stket", data, data / "run", **SMALL_STKET, epochs=1, device="cpu", **settings)


def test_sgcls_trains_on_annotated_pairs_and_is_tested_on_all(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / split, [arrays() for _ in range(4)])
    assert train(tmp_path, protocol="sgcls", held_out=0.5).step == 2
    with pytest.raises(ValueError, match=r"0.npz: boxes \[1, 2\] have no union features"):
        evaluate(tmp_path, "sgcls")


@pytest.mark.parametrize("protocol", ["predcls", "sgcls", "sgdet"])
def test_any_array_may_be_an_empty_list(protocol, tmp_path):
    full, no_pairs = arrays((1, 1)), arrays((0,)) | {"pairs": [], "union_features": [], "targets": []}
    videos = [full, no_pairs, {name: [] for name in full}]
    write(tmp_path / "test", map(with_truth, videos) if protocol == "sgdet" else videos)
    scores = evaluate(tmp_path, protocol)
    assert (scores["videos"], scores["frames"]) == (3, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"true_pairs": np.full((5, 2), -1)}, "true_pairs must lie between 0 and 6"),
        ({"true_labels": np.ones(6, int)}, r"true_labels must have shape \[7\]"),
        ({"true_labels": np.full(7, 37)}, "true_labels must lie between"),
        ({"true_box_frame": np.full(7, 0.5)}, "true_box_frame must hold integers"),
        ({"true_boxes": np.full((7, 4), np.nan)}, "true_boxes has values that are not finite"),
    ],
)
def test_a_bad_truth_is_named(change, cause, tmp_path):
    write(tmp_path / "test", [with_truth(arrays()) | change])
    with pytest.raises(ValueError, match=f"0.npz: {cause}"):
        evaluate(tmp_path, "sgdet")


def test_bad_files_are_named_together_before_the_first_step(tmp_path):
    faults = [{}, {"detector_probs": None}, {"features": np.full((7, 12), np.nan)}, {"targets": np.zeros((5, 26))}]
    write(tmp_path / "train", [arrays() | fault for fault in faults])
    with pytest.raises(ValueError, match=r"1.npz: .*detector_probs.*2.npz: .*not finite.*3.npz: .*one attention"):
        train(tmp_path, protocol="sgdet", held_out=0)
    assert not (tmp_path / "run/tensorboard").exists()


def test_held_out_videos_without_pairs_are_refused_before_the_first_step(tmp_path):
    write(tmp_path / "train", [arrays((0,)), arrays()])
    with pytest.raises(ValueError, match="held-out videos have no true triplets"):
        train(tmp_path)
    assert not (tmp_path / "run/tensorboard").exists()


def test_a_detector_is_refused_where_there_are_no_frames(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / split, [arrays(), arrays()])
    with pytest.raises(ValueError, match="no effect"):
        train(tmp_path, detector="faster_rcnn_ag.pth")
    with pytest.raises(ValueError, match="no effect"):
        evaluate(tmp_path, "predcls", detector="faster_rcnn_ag.pth")


def test_other_numbers_in_files_of_the_same_size_are_other_content(tmp_path):
    contents = set()
    for _ in range(2):
        write(tmp_path / "train", [arrays()])
        contents.add(open_split(tmp_path, "train", CONFIG, None, None, "cpu").content())
    assert len(contents) == 2


@pytest.mark.parametrize(
    ("trained", "asked", "cause"),
    [
        ({}, {"protocol": "sgcls"}, "predcls does not train"),
        ({"spatial_knowledge": False}, {}, "spatial_knowledge was off"),
        ({"temporal_knowledge": False}, {}, "temporal_knowledge was off"),
        ({}, {"heads": 4}, "heads=8"),
        ({}, {"predicates": (4, 5, 17)}, r"predicates=\(3, 6, 17\)"),
    ],
)
def test_a_part_that_was_never_trained_is_not_run(trained, asked, cause):
    with pytest.raises(ValueError, match=cause):
        replace(CONFIG, **asked).expect_weights_fit(replace(CONFIG, **trained))


def test_a_setting_is_unused_just_where_it_changes_nothing():
    assert CONFIG.unused().keys() == {"match_iou"}
    assert not replace(CONFIG, matching="iou").unused()
    assert {"window", "sta_span"} <= replace(CONFIG, sta_layers=0).unused().keys()
    assert "contact_threshold" in replace(CONFIG, temporal_knowledge=False).unused()
    assert "matching" not in replace(CONFIG, sta_layers=0).unused()
