"""A kill or a full disk loses nothing that was stored."""

import multiprocessing
import random
import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import statm_models
from statm_models.storage.slot_store import SlotStore
from tests.support.cli import assert_refused, statm
from tests.support.recorded import CLEVRER, DATA
from tests.support.runs import load_state_dict, train, train_command

pytest.importorskip("lightning")
pytest.importorskip("av")
# Forked children start at once, with all that is imported here. They must then keep to one thread.
pytestmark = [
    pytest.mark.usefixtures("_one_thread"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's GPU threads do not survive a fork"),
]


@contextmanager
def disk_full_beyond(size):
    """Make every write fail that goes beyond `size` bytes into its file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def killed_until_done(work):
    """Start `work` and kill it at a random moment, later each time, until it finishes. Return the number of kills."""
    rng = random.Random(0)
    for kills in range(32):
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join(rng.uniform(0.5, 1) * 0.02 * 1.25**kills)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        if process.exitcode == 0:
            return kills
    raise AssertionError("it hangs")


def test_training_survives_kills(tmp_path):
    settings = {"steps": 24, "checkpoint_every": 1}
    train(tmp_path / "unbroken", **settings)
    assert killed_until_done(lambda: train(tmp_path / "broken", **settings))
    expected = load_state_dict(tmp_path / "unbroken")
    torch.testing.assert_close(load_state_dict(tmp_path / "broken"), expected, rtol=0, atol=0)


def extract(checkpoint, out):
    statm_models.extract(checkpoint, out, data=CLEVRER, batch_size=1, device="cpu")
    return np.concatenate([np.load(out / f"{split}.npy") for split in ("train", "validation", "test")])


def test_extraction_survives_kills_and_a_full_disk(extractor, tmp_path, monkeypatch):
    whole = extract(extractor, tmp_path / "unbroken")
    assert killed_until_done(lambda: extract(extractor, tmp_path / "killed"))
    assert np.array_equal(extract(extractor, tmp_path / "killed"), whole)

    with monkeypatch.context() as patch:
        patch.setattr(SlotStore, "write", disk_full_beyond(whole[0].nbytes + 1000)(SlotStore.write))
        with pytest.raises(OSError, match="too large"):
            extract(extractor, tmp_path / "full")
    assert np.load(tmp_path / "full/train.state.npy").tolist() == [1, 0]
    assert np.array_equal(extract(extractor, tmp_path / "full"), whole)


def test_a_full_disk_stops_training_and_spares_its_checkpoints(tmp_path):
    train(tmp_path, checkpoint_every=2)
    unbroken = {name: x.clone() for name, x in load_state_dict(tmp_path).items()}
    for name in ("model", "checkpoint-0000004"):
        (tmp_path / f"{name}.safetensors").unlink()
    before = contents(tmp_path)
    with disk_full_beyond(20_000):
        result = statm(*train_command(tmp_path))
    assert_refused(result, "checkpoint-0000004.safetensors: could not be written", notices=1)
    assert contents(tmp_path) == before
    train(tmp_path)
    torch.testing.assert_close(load_state_dict(tmp_path), unbroken, rtol=0, atol=0)


def test_a_full_disk_leaves_no_half_written_output(extractor, tmp_path):
    before = contents(tmp_path)
    with disk_full_beyond(1000):
        assert_refused(statm("segment", extractor, DATA / "videos/h264.mp4", "--out", tmp_path / "out"), "too large")
        with pytest.raises(OSError, match="could not be written"):
            statm_models.save(statm_models.load(extractor), extractor)
    assert contents(tmp_path) == before
    assert list(tmp_path.iterdir()) == [extractor]


def test_a_model_beyond_the_memory_gets_one_line(tmp_path):
    assert_refused(statm(*train_command(tmp_path, mlp_dim=10**13)), "out of memory")
