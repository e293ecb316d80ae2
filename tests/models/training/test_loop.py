"""Runs of every family at toy size: their precision, their host syncs, and resuming on a GPU."""

import json
import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import statm_models
from statm_kernels.runtime.precision import PRECISIONS
from statm_models.data.scenes import Shapes
from statm_models.registry import PRESETS
from tests.data.release import write as release
from tests.support.backbones import shared_tiny_vit
from tests.support.runs import SHAPES
from tests.support.small_models import SMALL_SAVI, SMALL_SLOTCONTRAST, SMALL_STEVE

pytest.importorskip("lightning")
pytest.importorskip("av")
from statm_models.training.loop import Loop

SAVI = SMALL_SAVI | {"frames": 2}
RESNET = {"resnet_stages": [1], "transformer_layers": 1, "encoder_layers": [[32, 5, 1]] * 4, "corrector_qkv_dim": 16}
STEVE = SMALL_STEVE | {"size": 16, "dim": 16, "decoder_blocks": 1, "frames": 2, "validation_clips": 2}
SLOTCONTRAST = SMALL_SLOTCONTRAST | {"backbone": shared_tiny_vit(), "frames": 2}


def released(name, **changes):
    preset, data, overrides = release.RUNS[name]
    return preset, data, overrides | changes


# The preset, the data and the overrides.
RUNS = {
    "savi": ("statm_savi_small", SHAPES, SAVI),
    "savi from masks": ("statm_savi_small", SHAPES, SAVI | {"first_slots": "masks"}),
    "savi on own video": ("statm_savi_small", "h264.mp4", SAVI | {"slots": 3}),
    "savi++": ("statm_savi_pp", SHAPES, SAVI | RESNET),
    "tiny": ("statm_savi_tiny", SHAPES, SAVI),
    "tiny on own video": ("statm_savi_tiny", "h264.mp4", SAVI | {"slots": 3}),
    "steve": ("statm_steve", SHAPES, STEVE),
    "slotcontrast": ("slotcontrast", SHAPES, SLOTCONTRAST),
    "slotcontrast from its cache": ("statm_slotcontrast", "h264.mp4", SLOTCONTRAST | {"frames": 12, "flip": 0}),
    "extractor": released("extractor", frames=2),
    "dynamics": released("dynamics"),
    "slotformer": released("dynamics_long_burn_in"),
    "aloe": released("aloe"),
    "stket": released("stket"),
    "stket with its classifier": released("stket", protocol="sgcls", held_out=0.0),
}
LAST_CHECKPOINT = "checkpoint-0000004.safetensors"


@pytest.fixture(autouse=True)
def _beside_the_data(tmp_path, monkeypatch):
    shutil.copytree(release.HERE / "slots", tmp_path / "slots")
    release.add_data(tmp_path)
    (tmp_path / "detections/train").mkdir(parents=True)
    for file in (release.HERE / "detections/train").iterdir():
        arrays = dict(np.load(file))
        probs = np.full((len(arrays["boxes"]), 3), 1 / 3, np.float32)
        np.savez(tmp_path / "detections/train" / file.name, **arrays, detector_probs=probs)
    monkeypatch.chdir(tmp_path)


def train(name, device, out="run", **changes):
    """Four steps, with checkpoints after the second and the last."""
    preset, data, overrides = RUNS[name]
    how = {"device": device, "workers": 0, "checkpoint_every": 2}
    return statm_models.train(preset, data, out, **how, steps=4, batch_size=2, **overrides | changes)


def cut_back(run):
    """Leave the run as if it had been killed after its first checkpoint, and return the last one's tensors."""
    last = (run.folder / LAST_CHECKPOINT).rename("unbroken.safetensors")
    run.checkpoint.unlink()
    return load_file(last)


def test_presets_train_in_tf32_which_on_a_cpu_is_float32():
    assert {preset.settings.precision for preset in PRESETS.values()} == {"tf32"}
    default = train("savi", "cpu", "default")
    exact = train("savi", "cpu", "exact", precision="float32")
    assert json.loads((default.folder / "run.json").read_text())["precision"] == "tf32"
    torch.testing.assert_close(load_file(default.checkpoint), load_file(exact.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "expected"), [("float32", "ieee"), ("tf32", "tf32"), ("bfloat16", "ieee")])
def test_a_run_sets_torch_up_for_itself_alone(precision, expected, monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        return matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.benchmark, torch.get_deterministic_debug_mode()

    seen = set()
    monkeypatch.setattr(Loop, "on_after_backward", lambda _: seen.add(settings()))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = settings()
    train("savi", "cpu", precision=precision)
    assert seen == {(expected, expected, False, 2)}
    assert settings() == before


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [("savi", "video", "video must lie in"), ("steve", "video", "video must lie in"), ("savi", "boxes", "boxes must")],
)
def test_examples_out_of_range_stop_a_run(name, field, message, monkeypatch):
    read = Shapes.read

    def spoiled(*arguments):
        clip = read(*arguments)
        return clip._replace(**{field: 255 * getattr(clip, field)})

    monkeypatch.setattr(Shapes, "read", spoiled)
    with pytest.raises(ValueError, match=message):
        train(name, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", RUNS)
def test_a_step_waits_for_the_gpu_once(name, precision, monkeypatch):
    """The third step, from the move of its batch to that of the next. By then every kernel has been used."""
    transfer = Loop.transfer_batch_to_device
    recorded = []

    def watched_transfer(loop, *arguments):
        watching.close()
        if loop.progress.step == 2:
            recorded.append(watching.enter_context(warnings.catch_warnings(record=True, action="always")))
            watching.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("warn")
        return transfer(loop, *arguments)

    monkeypatch.setattr(Loop, "transfer_batch_to_device", watched_transfer)
    with ExitStack() as watching:
        train(name, "cuda", precision=precision)
    (caught,) = recorded
    syncs = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert [Path(sync.filename).name for sync in syncs] == ["loop.py"], [(x.filename, x.lineno) for x in syncs]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*deterministic")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumed_on_a_gpu_has_the_same_bits(name):
    unbroken = cut_back(train(name, "cuda"))
    resumed = train(name, "cuda")
    assert resumed.loss is not None
    torch.testing.assert_close(load_file(resumed.folder / LAST_CHECKPOINT), unbroken, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["savi", "tiny"])  # Adam and SOAP
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_moves_between_a_cpu_and_a_gpu(name, first, second):
    unbroken = train(name, first)
    cut_back(unbroken)
    assert train(name, second).loss == pytest.approx(unbroken.loss, rel=0.01)
