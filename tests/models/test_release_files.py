"""What users stored with the first release still opens, and its unfinished runs resume."""

import json
import shutil

import numpy as np
import pytest
import torch

import statm_models
from statm_models.registry import FAMILIES
from tests.data.release import write as release
from tests.data.release import write_slot_attention

pytest.importorskip("lightning")
pytest.importorskip("av")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(release.HERE, tmp_path, dirs_exist_ok=True)
    release.add_data(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_recorded(name, output):
    with np.load("outputs.npz") as outputs:
        torch.testing.assert_close(output, torch.from_numpy(outputs[name]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["savi", "steve", "extractor", "dynamics", "aloe", "stket"])
def test_a_checkpoint_gives_its_outputs(family):
    model = statm_models.load(f"checkpoints/{family}.safetensors")
    assert type(model) is FAMILIES[family].model
    assert_recorded(family, release.output(family, model))


def test_a_models_state_dict_loads_strictly():
    model = FAMILIES["savi"].model(statm_models.load("checkpoints/savi.safetensors").config).eval()
    model.load_state_dict(torch.load("savi_state_dict.pt"))
    assert_recorded("savi", release.output("savi", model))


@torch.no_grad()
def test_a_block_goes_on_from_a_pickled_memory():
    block = release.block()
    block.load_state_dict(torch.load("block_state_dict.pt"))
    memory = torch.load("ring_memory.pt", weights_only=False)
    assert_recorded("block", block(release.drawn(1, 3, 8), memory)[0])


def test_a_slot_attention_gets_the_biases_that_its_gru_was_trained_with():
    stored = torch.load("slot_attention.pt")
    layer = write_slot_attention.layer()
    layer.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(layer(*stored["inputs"]), stored["output"])


@pytest.mark.parametrize("name", release.RUNS)
def test_an_unfinished_run_ends_as_it_would_have(name, tmp_path):
    run = release.train(name)
    assert run.step == release.STEPS
    assert run.loss == pytest.approx(json.loads((tmp_path / "last_losses.json").read_text())[name], rel=2e-3)
    assert release.train(name).loss is None


@pytest.mark.parametrize(("folder", "split"), [("slots", "train"), ("movi_slots", "validation")])
def test_an_unfinished_extraction_ends_as_it_would_have(folder, split, movi):
    whole = np.load(f"{folder}/{split}.npy")
    np.save(f"{folder}/{split}.npy", whole * np.float32([1, 0])[:, None, None, None])
    np.save(f"{folder}/{split}.state.npy", np.uint8([1, 0]))
    summary = release.extract(folder) if folder == "slots" else release.extract_movi(movi, folder)
    assert summary["videos"][split] == 2
    assert np.load(f"{folder}/{split}.npy") == pytest.approx(whole, abs=1e-3)


@pytest.mark.parametrize("family", ["dynamics", "aloe"])
def test_stored_slots_serve_the_models_trained_on_them(family):
    scores = statm_models.evaluate(f"checkpoints/{family}.safetensors", "clevrer", slots="slots", device="cpu")
    assert scores["videos"] == 1
