"""Slot folders, and the models that are trained on them, belong to one extractor and one set of videos."""

import json
import shutil

import numpy as np
import pytest
import torch

import statm_models
from tests.data.release import write as release
from tests.support.recorded import CLEVRER
from tests.support.small_models import SMALL_ALOE, SMALL_DYNAMICS, SMALL_EXTRACTOR

pytest.importorskip("lightning")
pytest.importorskip("av")
from statm_models.data.clevrer import SkippedVideoWarning
from statm_models.data.movi import MOVi
from statm_models.data.tfrecord import masked_crc
from statm_models.families.dynamics.clips import valid_starts

TRAINED = release.HERE / "checkpoints"


@pytest.fixture(autouse=True)
def _beside_a_copy_of_clevrer(tmp_path, monkeypatch):
    shutil.copytree(CLEVRER, tmp_path / "clevrer")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def video(tmp_path):
    return next(tmp_path.rglob("video_00001.mp4"))


def extract(out="slots", checkpoint=TRAINED / "extractor.safetensors", data="clevrer"):
    return statm_models.extract(checkpoint, out, data=data, splits=["train"], device="cpu")


def lengthen():
    return statm_models.extract(TRAINED / "dynamics.safetensors", "longer", slots="slots", device="cpu")


def train_dynamics(out, data="clevrer", slots="slots", **changes):
    settings = SMALL_DYNAMICS | {"horizon": 2, "steps": 1, "batch_size": 2} | changes
    return statm_models.train("statm_dynamics", data, out, slots=slots, device="cpu", **settings)


def test_a_repaired_video_is_extracted_by_the_next_run(video):
    whole = video.read_bytes()
    video.write_bytes(whole[:500])
    for _ in range(2):
        with pytest.warns(SkippedVideoWarning, match="video_00001"):
            assert extract()["skipped"] == 1
    assert lengthen()["skipped"] == 1
    video.write_bytes(whole)
    assert (extract()["skipped"], lengthen()["skipped"]) == (0, 0)
    assert np.load("slots/train.npy") == pytest.approx(np.load(release.HERE / "slots/train.npy"), abs=1e-3)
    assert train_dynamics("run").step == 1


def test_slots_are_refused_beside_other_videos(video, movi, tmp_path):
    extract()
    with pytest.raises(ValueError, match=r"slots of CLEVRER train.*not of movi_a train"):
        train_dynamics("run", movi)
    shutil.copy(next(tmp_path.rglob("video_10000.mp4")), video)
    with pytest.raises(FileExistsError, match="train video 1 has changed"):
        extract()
    with pytest.raises(ValueError, match="train video 1 are of another video"):
        train_dynamics("run")
    extract("movi_slots", data=movi)
    with pytest.raises(ValueError, match="not of CLEVRER train"):
        statm_models.train("aloe", "clevrer", "run", slots="movi_slots", frames=2)


def test_movis_content_is_its_records_checksums(own_shards):
    before = MOVi(own_shards, "train")
    record = before.records[1]
    payload = record.read()[::-1]
    with record.path.open("r+b") as file:
        file.seek(record.offset)
        file.write(payload + masked_crc(payload).to_bytes(4, "little"))
    after = MOVi(own_shards, "train")
    assert after.fingerprint == before.fingerprint
    assert after.content != before.content
    assert [a == b for a, b in zip(before.digests, after.digests, strict=True)] == [True, False, True, True]


def test_runs_notice_changed_slots_and_answers(tmp_path):
    def train_aloe():
        return statm_models.train("aloe", "clevrer", "aloe", slots="slots", steps=1, batch_size=2, **SMALL_ALOE)

    extract()
    train_dynamics("dynamics")
    train_aloe()
    file = tmp_path / "clevrer/questions/train.json"
    scenes = json.loads(file.read_text())
    question = next(each for each in scenes[0]["questions"] if each["question_type"] == "descriptive")
    question["answer"] = "yes" if question["answer"] != "yes" else "no"
    file.write_text(json.dumps(scenes))
    with pytest.raises(FileExistsError, match="whose content is"):
        train_aloe()
    np.save("slots/train.npy", 2 * np.load("slots/train.npy"))
    with pytest.raises(FileExistsError, match="whose content is"):
        train_dynamics("dynamics")


def test_dynamics_decode_with_the_extractor_of_their_slots():
    other = statm_models.create("savi_clevrer", **SMALL_EXTRACTOR)
    statm_models.save(other, "other.safetensors")
    extract(checkpoint="other.safetensors")
    run = train_dynamics("run", weights=TRAINED / "dynamics.safetensors")
    decoder = statm_models.load(run.checkpoint).decoder
    torch.testing.assert_close(decoder.state_dict(), other.decoder.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="decoder_dim must be 4 for these slots"):
        train_dynamics("wider", decoder_dim=8)


def test_a_disk_that_is_too_small_is_refused_before_any_video_is_read(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="GB free"):
        extract()
    assert [entry.name for entry in tmp_path.iterdir()] == ["clevrer"]


def test_an_object_must_show_in_the_last_three_steps_of_the_burn_in():
    # From frame s, a burn-in of 8 steps of 3 frames ends with s + 15, s + 18 and s + 21, and the clip with s + 27.
    starts = valid_starts([40], frames=60, length=10, burn_in=8, stride=3)
    assert starts == [*range(13), *range(25, 33)]
