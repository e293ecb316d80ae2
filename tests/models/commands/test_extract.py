import shutil

import numpy as np
import pytest

import statm_models
from tests.support.cli import assert_refused, statm
from tests.support.recorded import CLEVRER

pytest.importorskip("lightning")
pytest.importorskip("av")
from statm_models.storage.slot_store import SlotStore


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
