"""Training SlotContrast: the cache, resuming and the split of a batch change no result. And the other commands."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import statm_models
from statm_models.backbone.frozen import Backbone
from statm_models.families.slotcontrast.clips import SquareCrops
from statm_models.families.slotcontrast.config import SlotContrastSettings
from tests.support.backbones import shared_tiny_vit, tiny_vit
from tests.support.cli import ENVIRONMENT, as_options
from tests.support.small_models import SMALL_SLOTCONTRAST

pytest.importorskip("lightning")

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TOY = SMALL_SLOTCONTRAST | {"steps": 6, "batch_size": 4, "frames": 3, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def davis(tmp_path_factory):
    """Videos of noise in DAVIS's layout, twice as wide as high. One is shorter than a clip."""
    root = tmp_path_factory.mktemp("davis")
    rng = np.random.default_rng(0)
    mask = np.zeros((24, 48), np.uint8)
    mask[4:12, 8:30] = 1
    for name, frames in {"a": 7, "b": 2, "c": 4}.items():
        for folder in ("JPEGImages", "Annotations"):
            (root / folder / name).mkdir(parents=True)
        for frame in range(frames):
            Image.fromarray(rng.integers(256, size=(24, 48, 3), dtype=np.uint8)).save(
                root / f"JPEGImages/{name}/{frame:05}.jpg"
            )
            Image.fromarray(mask).save(root / f"Annotations/{name}/{frame:05}.png")
    (root / "ImageSets").mkdir()
    (root / "ImageSets/train.txt").write_text("a\nb\n")
    (root / "ImageSets/val.txt").write_text("c\n")
    return root


@pytest.fixture
def encoded(monkeypatch):
    """How many clips each call of a backbone encoded."""
    counts = []
    forward = Backbone.forward
    monkeypatch.setattr(Backbone, "forward", lambda self, video: counts.append(len(video)) or forward(self, video))
    monkeypatch.setattr("statm_models.families.slotcontrast.task.SlotContrastTask.pictures", lambda *_: {})
    return counts


def train(data, out, **changes):
    options = {"device": "cpu", "workers": 0, "backbone": shared_tiny_vit()} | TOY | changes
    return statm_models.train("statm_slotcontrast", data, out, **options)


def assert_same_weights(run, other, atol=0.0):
    torch.testing.assert_close(
        load_file(run / "model.safetensors"), load_file(other / "model.safetensors"), rtol=0, atol=atol
    )


@DEVICES
def test_the_cache_spares_the_backbone_and_changes_no_bit(device, davis, tmp_path, encoded):
    train(davis, tmp_path / "uncached", device=device, feature_cache_gb=0)
    assert sum(encoded) == 24
    assert not (tmp_path / "uncached/cache/features").exists()
    for name in ("cold", "warm"):
        encoded.clear()
        train(davis, tmp_path / name, device=device, cache=tmp_path / "cache")
        assert_same_weights(tmp_path / name, tmp_path / "uncached")
    entries = list((tmp_path / "cache/features").glob("*/*.npz"))
    assert 4 < len(entries) <= 8  # four windows, each both ways round
    # A GPU's last features are still on their way when a run ends.
    assert sum(encoded) == 0 if device == "cpu" else sum(encoded) < 24


@pytest.mark.parametrize("change", ["backbone", "size", "precision"])
def test_a_shared_cache_serves_no_other_runs_features(change, davis, tmp_path):
    changes = {
        "steps": 1,
        change: {"backbone": tiny_vit(tmp_path / "vit", 1), "size": 24, "precision": "bfloat16"}[change],
    }
    train(davis, tmp_path / "first", cache=tmp_path / "cache", steps=1)
    shared = train(davis, tmp_path / "shared", cache=tmp_path / "cache", **changes)
    assert shared.loss == train(davis, tmp_path / "alone", **changes).loss


@pytest.mark.parametrize("changes", [{}, {"crop": True}], ids=["cached", "cropped"])
def test_a_resumed_run_has_the_same_bits_whatever_is_left_of_its_cache(changes, davis, tmp_path):
    train(davis, tmp_path / "whole", checkpoint_every=3, **changes)
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for file in [cut / "model.safetensors", cut / "checkpoint-0000006.safetensors", *sorted(cut.rglob("*.npz"))[::2]]:
        file.unlink()
    assert train(davis, cut, **changes).loss is not None
    assert_same_weights(cut, tmp_path / "whole")


def test_a_run_does_not_resume_on_another_backbone(davis, tmp_path):
    folder = tiny_vit(tmp_path / "vit")
    train(davis, tmp_path / "run", backbone=folder, steps=1)
    tiny_vit(folder, seed=1)
    with pytest.raises(ValueError, match="made with another backbone"):
        train(davis, tmp_path / "run", backbone=folder, steps=1)


def first_gradients(run):
    """After one update, Adam's first moment is a tenth of the gradient."""
    stored = load_file(run / "checkpoint-0000001.safetensors")
    return torch.cat([x.flatten() for name, x in sorted(stored.items()) if name.endswith("/exp_avg")])


def test_negatives_come_from_the_whole_batch_however_it_is_split(davis, tmp_path):
    unclipped = {"steps": 1, "max_grad_norm": None}
    whole = train(davis, tmp_path / "whole", **unclipped)
    parts = train(davis, tmp_path / "parts", accumulate=4, workers=1, **unclipped)
    assert parts.loss == pytest.approx(whole.loss, rel=1e-5)

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["train", "statm_slotcontrast", "--data", str(davis), "--out", str(tmp_path / "ranks"), "--device", "cpu"]
    options = as_options(TOY | unclipped | {"backbone": shared_tiny_vit()})
    arguments = [*torchrun, "--nproc-per-node", "2", "-m", "statm_models", *command, "--accumulate", "2", *options]
    result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    expected = first_gradients(tmp_path / "whole")
    for split in ("parts", "ranks"):
        assert (first_gradients(tmp_path / split) - expected).norm() < 1e-4 * expected.norm()


def test_a_crop_is_one_square_for_the_whole_clip(davis):
    frames = torch.stack([torch.tensor(np.array(Image.open(file))) for file in sorted(davis.glob("JPEGImages/b/*"))])
    frames = frames.movedim(3, 1) / 255
    crops = SquareCrops(str(davis), size=24, frames=3)
    lefts = set()
    for seed in range(4):
        example = crops.example(1, np.random.default_rng(seed))
        assert example["counted"].tolist() == [True, True, False]
        errors = torch.stack([(frames[..., left : left + 24] - example["video"][:2]).abs().max() for left in range(25)])
        assert errors.min() < 0.02  # JPEG decoders round differently
        lefts.add(int(errors.argmin()))
    assert len(lefts) > 1


def test_crop_needs_an_annotated_data_set(tmp_path):
    with pytest.raises(ValueError, match="crop needs"):
        train("builtin:shapes", tmp_path, crop=True)


def test_the_schedule_is_the_authors():
    factors = [SlotContrastSettings().learning_rate_factor(step, 100_000) for step in (0, 1250, 2500, 51_250, 100_000)]
    assert factors == pytest.approx([0, 0.5, 1, 0.5**0.5, 0.5])


def test_a_run_learns_and_every_command_takes_it(davis, tmp_path):
    run = train(davis, tmp_path / "run", steps=20, learning_rate=1e-2)
    assert run.loss < 0.8 * train(davis, tmp_path / "start", steps=1).loss
    assert 0 < statm_models.evaluate(run.folder, davis, device="cpu")["mbo"] <= 1

    statm_models.segment(run.folder, davis / "JPEGImages/c", tmp_path / "masks", attention=True, device="cpu")
    summary = json.loads((tmp_path / "masks/summary.json").read_text())
    assert (summary["frames"], summary["slots"]) == (4, 3)
    extracted = statm_models.extract(
        run.folder, tmp_path / "slots", data="builtin:shapes", splits=["validation"], device="cpu"
    )
    assert extracted["shape"][1:] == [3, 16]
