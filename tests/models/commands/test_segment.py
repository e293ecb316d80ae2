import functools
import json
import shutil

import numpy as np
import pytest
import torch

import statm_models
from tests.support.cli import assert_refused, statm, statm_json
from tests.support.recorded import DATA
from tests.support.small_models import save_small_savi

pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")
from statm_models.data.video import iter_frames, resize_frames  # noqa: E402
from statm_models.tracking.tracker import Tracker  # noqa: E402

VIDEOS = DATA / "videos"
BOXES = [[0.1, 0.0, 0.4, 0.3], [0.5, 0.1, 0.9, 0.5]]


@pytest.fixture
def model(tmp_path):
    return save_small_savi(tmp_path / "model.safetensors", capacity=None)


def test_outputs_equal_one_pass_of_the_model(model, tmp_path):
    out, video = tmp_path / "out", VIDEOS / "variable_rate.mp4"
    (tmp_path / "boxes.json").write_text(json.dumps(BOXES), encoding="utf-8-sig")
    options = ["--boxes", tmp_path / "boxes.json", "--attention", "--device", "cpu"]
    result = statm_json("segment", model, video, "--out", out, *options)
    assert (result["frames"], result["slots"], result["capacity"]) == (12, 3, None)
    loaded, clip = statm_models.load(model), resize_frames(statm_models.read_video(video), 16, 16)[None] / 255
    with torch.no_grad():
        tracks = loaded.track(clip, torch.tensor([BOXES]), return_attention=True)
        labels = torch.nn.functional.interpolate(loaded.masks(tracks)[0], (64, 96), mode="bilinear").argmax(1)
    for name in ("slots", "attention"):
        torch.testing.assert_close(torch.tensor(np.load(out / f"{name}.npy")), getattr(tracks, name)[0])
    written = np.stack([np.asarray(Image.open(file)) for file in sorted((out / "masks").iterdir())])
    assert (written == labels.numpy()).mean() > 0.999
    times = [[frame.seconds for frame in iter_frames(path)] for path in (out / "overlay.mp4", video)]
    assert times[0] == pytest.approx(times[1], abs=1e-3)


def test_an_unlimited_memory_is_cut_only_past_the_limit_and_with_a_notice(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("statm_models.commands.segment.MAX_CAPACITY", 10)
    run = functools.partial(statm_models.segment, model, VIDEOS / "h264.mp4", boxes=BOXES)
    assert run(tmp_path / "all", capacity=None)["capacity"] is None
    assert not caplog.messages
    assert run(tmp_path / "cut")["capacity"] == 10
    assert caplog.messages == ["from here on the memory keeps the last 10 frames; --capacity all keeps all"]
    whole, cut = (np.load(tmp_path / name / "slots.npy") for name in ("all", "cut"))
    np.testing.assert_allclose(cut[:11], whole[:11], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "frames", "sides", "even_sides"),
    [
        ("portrait_rotated.mp4", 12, (96, 64), (96, 64)),
        ("odd_size.mp4", 12, (63, 97), (64, 98)),
        ("one_frame.mp4", 1, (64, 96), (64, 96)),
        ("truncated_midway.mp4", 7, (64, 96), (64, 96)),
        ("frames_16bit_gray", 12, (64, 96), (64, 96)),
    ],
)
def test_forms_of_video(name, frames, sides, even_sides, model, tmp_path):
    result = statm("segment", model, VIDEOS / name, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert "3x3 grid" in result.stderr
    assert result.stderr.count("cut short") == name.startswith("truncated")
    assert statm_models.read_video(tmp_path / "out/overlay.mp4").shape == (frames, 3, *even_sides)
    assert [np.asarray(Image.open(file)).shape for file in (tmp_path / "out/masks").iterdir()] == [sides] * frames


def test_a_model_that_starts_from_masks(tmp_path):
    model, labels = save_small_savi(tmp_path / "m.safetensors", first_slots="masks"), np.zeros((64, 96), np.uint8)
    labels[:20, :20], labels[40:, 50:] = 1, 3
    Image.fromarray(labels).save(tmp_path / "first.png")
    arguments = "segment", model, VIDEOS / "one_frame.mp4", "--out", tmp_path / "out"
    assert_refused(statm(*arguments), "first frame's masks")
    Image.fromarray(labels.T).save(tmp_path / "turned.png")
    assert_refused(statm(*arguments, "--masks", tmp_path / "turned.png"), "is 64x96, but the video's frames are 96x64")
    assert statm_json(*arguments, "--masks", tmp_path / "first.png")["slots"] == 4


def test_bad_arguments_get_one_line_and_leave_nothing(model, tmp_path):
    video, box = VIDEOS / "h264.mp4", ("--box", "0,0,1,1")
    for arguments, cause in [
        ([VIDEOS / "gone.mp4", *box], "gone.mp4: no such file"),
        ([VIDEOS / "truncated_no_index.mp4", *box], "truncated_no_index.mp4: not a readable video"),
        ([video, "--box", "0,0,1"], "four numbers each"),
        ([video, "--box", "a,b,c,d"], "as numbers"),
        ([video, "--box", "0,0,30,40"], "fractions of the frame"),
        ([video, *box, "--out", tmp_path], "exists already"),
    ]:
        assert_refused(statm("segment", model, "--out", tmp_path / "out", *arguments), cause)
        assert list(tmp_path.iterdir()) == [model]


def test_a_folders_last_frame_is_checked_before_its_first_is_tracked(model, tmp_path, monkeypatch):
    frames = shutil.copytree(VIDEOS / "frames_unpadded", tmp_path / "frames")
    (frames / "12.png").write_bytes(b"not an image")
    monkeypatch.setattr(Tracker, "track", lambda *_, **__: pytest.fail("the work began"))
    assert_refused(statm("segment", model, frames, "--out", tmp_path / "out", "--box", "0,0,1,1"), "12.png: not a")
