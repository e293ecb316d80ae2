"""Training, scoring, segmenting and extracting on annotated videos, and segmenting folders of videos."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional

import statm_models
from tests.support.annotated import Image, drawn_labels, frame_name, write_davis, write_video, write_ytvis
from tests.support.cli import as_options, assert_refused, statm, statm_json
from tests.support.recorded import DATA
from tests.support.small_models import SMALL_EXTRACTOR, SMALL_SAVI, SMALL_STEVE, save_small_savi

# isort: split
from statm_models.data.video import resize_frames
from statm_models.tracking.streaming import enlarged_labels

FIRST_SLOTS = ["learned", "gaussian", "boxes", "masks"]


@pytest.fixture
def davis(tmp_path):
    return tmp_path / "DAVIS", write_davis(tmp_path / "DAVIS")


def read_masks(folder):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(folder.iterdir())])


def scores_of(true, predicted):
    """Of one video, from the public metrics."""
    counted = true != 255
    whole = true[None], predicted[None], counted[None]
    return {
        "ari": statm_models.ari(*whole).item(),
        "fg_ari": statm_models.fg_ari(*whole).item(),
        "mbo": statm_models.mbo(*whole).item(),
        "frame_fg_ari": statm_models.fg_ari(true, predicted, counted).mean().item(),
    }


@pytest.mark.parametrize("first_slots", FIRST_SLOTS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_scores_are_those_of_the_written_masks(first_slots, davis, tmp_path, device):
    root, labels = davis
    model = save_small_savi(tmp_path / "model.safetensors", first_slots=first_slots)
    written = statm_json("segment", model, root, "--out", tmp_path / "out", "--device", device)
    assert (written["videos"], written["frames"]) == (["bee", "cow"], 16)
    expected = []
    for name in written["videos"]:
        folder = tmp_path / "out/Annotations" / name
        assert sorted(file.name for file in folder.iterdir()) == [
            f"{frame_name(index)}.png" for index in range(len(labels[name]))
        ]
        assert Image.open(folder / "00010.png").mode == "P"
        predicted = read_masks(folder)
        hinted = None if first_slots in ("learned", "gaussian") else np.ones((1, 2), bool)
        assert predicted.min() > 0 if hinted is None else predicted.max() <= 2
        miou = statm_models.miou(labels[name][None], predicted[None], labels[name][None] != 255, hinted=hinted)
        expected.append(scores_of(labels[name], predicted) | {"miou": miou.item()})
    result = statm_json("eval", model, "--data", root, "--device", device)
    assert (result["videos"], result["scored_frames"]) == (2, 16)
    for score in expected[0]:
        assert result[score] == pytest.approx(np.mean([video[score] for video in expected]), abs=1e-6), score


@pytest.mark.parametrize("central_square", [False, True])
def test_only_annotated_frames_are_scored_but_all_are_seen(central_square, tmp_path):
    labels = drawn_labels(12)
    write_video(tmp_path, "a", labels, annotated=[0, 5, 10])
    write_video(tmp_path, "unlabelled", labels, annotated=[])
    model = statm_models.create("statm_savi_tiny", **SMALL_SAVI, first_slots="learned").eval()
    video, true = statm_models.read_video(tmp_path / "JPEGImages/a"), torch.tensor(labels[[5, 10]])
    if central_square:
        video, true = video[..., 8:32], functional.interpolate(true[None, ..., 8:32], 16, mode="nearest-exact")[0]
    with torch.no_grad():
        masks = model(resize_frames(video, 16, 16)[None] / 255).masks[0, [5, 10]]
    expected = scores_of(true, functional.interpolate(masks, true.shape[1:], mode="bilinear").argmax(1))
    result = statm_models.evaluate(model, tmp_path, skip_first=True, central_square=central_square, workers=1)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert (result["videos"], result["skipped"], result["scored_frames"]) == (1, 1, 2)


def test_an_object_gets_its_slot_when_it_enters(davis, tmp_path):
    root, _ = davis
    path = save_small_savi(tmp_path / "model.safetensors")
    statm_models.segment(path, root, tmp_path / "out", device="cpu")
    model = statm_models.load(path)
    video = resize_frames(statm_models.read_video(root / "JPEGImages/480p/bee"), 16, 16)[None] / 255
    boxes = torch.tensor([[[14, 20, 20, 32], [2, 0, 10, 10]]]) / torch.tensor([30, 34, 30, 34])
    with torch.no_grad():
        before = model.track(video[:, :3], boxes * torch.tensor([[0], [1]]))
        predicted = before.state.predicted.clone()
        predicted[:, 1] = model.initial_slots(video, boxes).slots[:, 1]
        state = before.state._replace(predicted=predicted, absent=torch.tensor([[True, False, False]]))
        after = model.track(video[:, 3:], state=state)
    slots = torch.tensor(np.load(tmp_path / "out/videos/bee/slots.npy"))
    torch.testing.assert_close(slots, torch.cat([before.slots[0], after.slots[0]]))
    assert 1 not in read_masks(tmp_path / "out/Annotations/bee")[:3]


@pytest.mark.parametrize("first_slots", ["boxes", "masks"])
def test_videos_may_start_with_no_object_or_have_none(first_slots, tmp_path):
    write_video(tmp_path, "empty", drawn_labels(3) * 0)
    write_video(tmp_path, "late", drawn_labels(3), annotated=[1, 2])
    model = save_small_savi(tmp_path / "model.safetensors", first_slots=first_slots)
    assert statm_models.segment(model, tmp_path, tmp_path / "out")["videos"] == ["empty", "late"]
    assert not read_masks(tmp_path / "out/Annotations/empty").any()
    late = read_masks(tmp_path / "out/Annotations/late")
    assert not late[0].any()
    expected = scores_of(drawn_labels(3)[1:], late[1:])["mbo"]
    assert statm_models.evaluate(model, tmp_path)["mbo"] == pytest.approx(expected)


def test_sparse_object_numbers_are_kept_and_a_box_model_takes_masks(davis, tmp_path):
    root, labels = davis
    first = Image.fromarray(np.where(labels["cow"][0] == 2, 200, labels["cow"][0]).astype(np.uint8))
    first.putpalette([channel for index in range(256) for channel in (index, 0, 0)])
    first.save(tmp_path / "first.png")
    model, out = save_small_savi(tmp_path / "model.safetensors"), tmp_path / "out"
    result = statm_models.segment(model, root / "JPEGImages/480p/cow", out, masks=tmp_path / "first.png")
    assert result["objects"] == [0, 1, 200]
    np.testing.assert_allclose(result["boxes"], [[14 / 24, 0.5, 20 / 24, 0.8], [2 / 24, 0, 10 / 24, 0.25]], atol=1e-6)
    assert (out / "masks/000004.png").exists()
    np.testing.assert_array_equal(read_masks(out / "Annotations/cow"), np.array([0, 1, 200])[read_masks(out / "masks")])


def test_a_folder_of_videos(tmp_path):
    folder, out = tmp_path / "clips", tmp_path / "clips/out"
    shutil.copytree(DATA / "videos/frames_unpadded", folder / "day/frames")
    for name, source in {
        "[b].mp4": "h264",
        "a.mp4": "h264",
        "a.mov": "one_frame",
        "bad.mp4": "truncated_no_index",
    }.items():
        shutil.copy(DATA / f"videos/{source}.mp4", folder / name)
    model = save_small_savi(tmp_path / "model.safetensors", first_slots="gaussian")
    result = statm_json("segment", model, folder, "--out", out)
    assert result["videos"] == ["[b]", "a.mov", "a.mp4", "day/frames"]
    assert ["bad.mp4: not a readable video" in fault for fault in result["skipped"]] == [True]
    assert not (out / "videos/bad").exists()
    assert (out / "Annotations/day/frames/12.png").exists()
    statm_models.segment(model, folder / "a.mp4", tmp_path / "alone")
    np.testing.assert_array_equal(read_masks(out / "Annotations/a.mp4"), read_masks(tmp_path / "alone/masks") + 1)
    assert statm_json("segment", model, folder, "--out", tmp_path / "again")["videos"] == result["videos"]


@pytest.mark.parametrize(("preset", "sizes"), [("statm_steve", SMALL_STEVE), ("savi_clevrer", SMALL_EXTRACTOR)])
def test_other_trackers_are_scored_on_whole_videos(preset, sizes, tmp_path):
    write_ytvis(tmp_path / "valid.json", tmp_path / "valid/JPEGImages", {"a": drawn_labels(7)})
    result = statm_models.evaluate(statm_models.create(preset, **sizes), tmp_path)
    assert result["scored_frames"] == 7
    assert result["protocol"]["frames"].endswith("pooled in each video")
    assert 0 < result["mbo"] < 1


def test_what_cannot_be_done_is_named(tmp_path):
    model = save_small_savi(tmp_path / "model.safetensors")
    vos, vis = tmp_path / "vos", tmp_path / "vis"
    for split in ("valid", "test"):
        for name in "ab":
            write_video(vos / split, name, drawn_labels(), annotated=[0])
    meta = {"videos": {"a": {"objects": {"2": {"frames": ["00010", "00015"]}}}}}
    (vos / "valid/meta.json").write_text(json.dumps(meta))
    write_ytvis(vis / "valid.json", vis / "valid/JPEGImages", {"a": drawn_labels()}, labelled=False)
    out = "--out", tmp_path / "out"
    for arguments, cause in [
        (["eval", model, "--data", vos], "only each object's first mask"),
        (["eval", model, "--data", vos, "--split", "test"], "no masks but those that this model starts from"),
        (["eval", model, "--data", vis], "no masks to score against"),
        (["segment", model, vis, *out], "video a has no masks"),
        (["segment", model, vos, *out, "--box", "0,0,1,1"], "are of one video, and there are 2"),
        (["segment", model, vos / "test/JPEGImages", *out, "--split", "val"], "has no splits"),
        (["train", "statm_savi_tiny", "--data", vos, *out], "no split 'train', only test, valid"),
    ]:
        assert_refused(statm(*arguments), cause)


@pytest.mark.parametrize("first_slots", ["learned", "boxes", "masks"])
def test_training_takes_the_training_split(first_slots, davis, tmp_path):
    root, _ = davis
    options = as_options(SMALL_SAVI | {"first_slots": first_slots})
    arguments = "--data", root, "--out", tmp_path / "run", "--steps", 2, "--batch-size", 2
    result = statm("train", "statm_savi_tiny", *arguments, *options)
    assert result.exit_code == 0, result.output
    assert "split train, 1 videos, 7 frames" in (tmp_path / "run/run.json").read_text()
    assert statm_models.load(tmp_path / "run").config.first_slots == first_slots


@pytest.mark.parametrize("first_slots", ["learned", "boxes"])
def test_extracted_clips_are_cut_from_whole_videos(first_slots, davis, tmp_path):
    root, _ = davis
    model = save_small_savi(tmp_path / "model.safetensors", first_slots=first_slots)
    result = statm_json("extract", model, "--data", root, "--out", tmp_path / "slots", "--frames", 6)
    assert result["videos"] == {"train": 2, "validation": 2}
    clips = json.loads((tmp_path / "slots/validation.clips.json").read_text())
    assert clips == [{"video": "bee", "first_frame": 0}, {"video": "bee", "first_frame": 5}]
    statm_models.segment(model, root, tmp_path / "out")
    whole = np.load(tmp_path / "out/videos/bee/slots.npy")
    np.testing.assert_allclose(np.load(tmp_path / "slots/validation.npy"), [whole[:6], whole[5:]], atol=1e-6)


def test_a_slot_may_win_only_between_the_points_of_the_grid():
    masks = torch.tensor([[[0.6, 0.0]], [[0.0, 0.6]], [[0.4, 0.4]], [[0.6, 0.0]]])
    assert enlarged_labels(masks, 1, 8).tolist() == [[0, 0, 0, 2, 2, 1, 1, 1]]
