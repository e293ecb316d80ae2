"""Experiments that edit nothing in the package: own data, models and tasks, loggers, files of settings, and tables."""

import csv
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import statm_models
from tests.support.cli import assert_refused, statm, statm_json
from tests.support.own_task import Fit, Points, StopAt, fit

lightning = pytest.importorskip("lightning.pytorch")
safetensors = pytest.importorskip("safetensors.torch")

TINY = "statm_savi_tiny"
SHAPES = "builtin:shapes"
SMALL = {"size": 16, "batch_size": 2, "workers": 0, "device": "cpu"}


def test_an_own_model_learns_in_place_and_its_file_holds_its_weights(tmp_path):
    states = random.getstate(), np.random.get_state()[1].tolist()
    model, run = fit(tmp_path, steps=80)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())
    assert model.weight.item() == pytest.approx(2, abs=0.1)
    assert torch.equal(safetensors.load_file(run.checkpoint)["weight"], model.weight)
    with pytest.raises(ValueError, match="your own code built"):
        statm_models.load(tmp_path)


class CountingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1
            self.param_groups[0]["lr"] /= self.state[parameter]["count"]
        return super().step(closure)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD, CountingSGD])
def test_a_stopped_or_lengthened_run_ends_with_the_same_bits(optimizer, tmp_path):
    task = type("Own", (Fit,), {"optimizer": lambda self: optimizer(self.model.parameters(), lr=0.1)})
    whole, _ = fit(tmp_path / "whole", task=task, steps=12, workers=1)
    _, stopped = fit(tmp_path / "parts", task=task, steps=8, callbacks=StopAt(3))
    assert (stopped.step, stopped.stop_signal, stopped.checkpoint.exists()) == (3, 0, True)
    with pytest.raises(FileExistsError, match="Once it has finished"):
        fit(tmp_path / "parts", task=task, steps=12)
    watcher = StopAt(None)
    fit(tmp_path / "parts", task=task, steps=8, callbacks=[watcher])
    assert [step for step, _ in watcher.seen] == [4, 5, 6, 7, 8]
    parts, run = fit(tmp_path / "parts", task=task, steps=12)
    assert (run.step, json.loads((run.folder / "run.json").read_text())["steps"]) == (12, 12)
    assert torch.equal(parts.weight, whole.weight)
    assert torch.equal(safetensors.load_file(run.checkpoint)["weight"], whole.weight)
    for shorter in ({"steps": 8}, {}):
        with pytest.raises(FileExistsError, match="holds another run"):
            fit(tmp_path / "parts", task=task, **shorter)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"data": Points(slope=3)}, "content"),
        ({"model": nn.Linear(1, 1)}, "own_model"),
        ({"task": type("Other", (Fit,), {})}, "own_task"),
    ],
)
def test_a_folder_is_not_resumed_with_other_data_or_code(change, name, tmp_path):
    fit(tmp_path, steps=1)
    with pytest.raises(FileExistsError, match=name):
        fit(tmp_path, steps=1, **change)


def test_tied_weights_a_mask_and_a_frozen_layer_survive(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1), nn.BatchNorm1d(1).eval())
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    _, run = fit(tmp_path, model, steps=2, validation_data=Points(), validate_every=1)
    assert safetensors.load_file(run.checkpoint).keys() == model.state_dict().keys()
    assert model[2].num_batches_tracked == 0


def test_the_best_model_is_kept_and_early_stopping_sees_the_scores(tmp_path):
    """On its way from a slope of 0 to 2, the model passes the held-out data's 1."""
    stopping = lightning.callbacks.EarlyStopping("validation", mode="max", patience=3)
    model, run = fit(tmp_path, steps=100, validation_data=Points(slope=1), validate_every=2, callbacks=stopping)
    assert run.step < 30
    assert run.checkpoint.name == "model.safetensors"
    assert model.weight.item() == pytest.approx(1, abs=0.15)


def test_loggers_get_the_curves_the_settings_and_a_monitors_true_rates(tmp_path):
    task = type("Decaying", (Fit,), {"learning_rates": lambda self, step, scores: [1 / (step + 1)]})
    own = lightning.loggers.CSVLogger(tmp_path / "elsewhere")
    monitor = lightning.callbacks.LearningRateMonitor("step")
    fit(tmp_path / "run", task=task, steps=3, logger=["csv", own], callbacks=monitor)
    assert monitor.lrs["lr-Adam"] == pytest.approx([1, 1 / 2, 1 / 3])
    for folder in (tmp_path / "run/csv/version_0", tmp_path / "elsewhere/lightning_logs/version_0"):
        rows = [row for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines()) if row["loss/total"]]
        assert [(int(row["step"]), float(row["learning_rate"])) for row in rows] == [(1, 1), (2, 1 / 2), (3, 1 / 3)]
        assert "batch_size: 4" in (folder / "hparams.yaml").read_text()


def videos(form):
    generator = torch.Generator().manual_seed(0)
    return [form(torch.randint(256, (frames, 3, 20, 24), generator=generator).byte()) for frames in (9, 2, 30)]


def test_every_form_of_a_video_trains_alike(tmp_path):
    forms = [
        lambda x: x,
        lambda x: (x / 255, "a label"),
        lambda x: {"video": x.permute(0, 2, 3, 1).numpy(), "name": "clip"},
    ]
    runs = [statm_models.train(TINY, videos(form), tmp_path / str(i), steps=3, **SMALL) for i, form in enumerate(forms)]
    assert len({run.loss for run in runs}) == 1
    assert statm_models.load(runs[0].checkpoint).config.first_slots == "learned"


def test_a_datasets_boxes_and_flow_are_used(tmp_path):
    def form(x):
        boxes = torch.tensor([0.1, 0.1, 0.6, 0.6]).expand(len(x), 2, 4)
        return {"video": x, "boxes": boxes, "flow": torch.ones(len(x), 2, 20, 24)}

    run = statm_models.train(TINY, videos(form), tmp_path, steps=1, overrides={"targets": ["flow"]}, **SMALL)
    assert statm_models.load(run.checkpoint).config.conditioned


def test_dynamics_train_on_a_dataset_of_slots(tmp_path):
    sizes = {"dim": 16, "heads": 1, "mlp_dim": 16, "layers": 1, "capacity": 2, "horizon": 2}
    run = statm_models.train("statm_dynamics", list(torch.randn(3, 6, 4, 8)), tmp_path, steps=1, batch_size=2, **sizes)
    assert statm_models.load(run.checkpoint).config.slot_dim == 8


@pytest.mark.parametrize(
    ("preset", "data", "error", "message"),
    [
        (TINY, videos(lambda x: x.float()), ValueError, r"\[0, 1\]"),
        (TINY, videos(lambda x: x[0]), ValueError, r"\[T, 3, H, W\]"),
        (TINY, videos(lambda x: {"frames": x}), ValueError, "the keys \\['frames'\\]"),
        (TINY, videos(lambda x: {"video": x, "boxes": torch.ones(4)}), ValueError, "boxes must have shape"),
        (TINY, [], ValueError, "empty"),
        (TINY, torch.utils.data.DataLoader(videos(lambda x: x)), TypeError, "got DataLoader"),
        ("aloe", videos(lambda x: x), ValueError, "your own task="),
        (None, videos(lambda x: x), TypeError, "both model= and task="),
    ],
)
def test_bad_data_is_named(preset, data, error, message, tmp_path):
    with pytest.raises(error, match=message):
        statm_models.train(preset, data, tmp_path, steps=1, batch_size=2, workers=0)


def test_a_presets_model_loads_again_unless_it_was_edited(tmp_path):
    options = {"steps": 1, "batch_size": 2, "workers": 0, "device": "cpu"}
    model = statm_models.create(TINY, size=16).eval()
    run = statm_models.train(TINY, SHAPES, tmp_path / "plain", model=model, **options)
    torch.testing.assert_close(statm_models.load(run.checkpoint).state_dict(), model.state_dict())

    model.predictor.mlp_norm = nn.Identity()
    run = statm_models.train(TINY, SHAPES, tmp_path / "edited", model=model, **options)
    with pytest.raises(ValueError, match="your own code built"):
        statm_models.load(run.checkpoint)
    with pytest.raises(ValueError, match="needs a model with size=8"):
        statm_models.train(TINY, SHAPES, tmp_path / "resized", model=model, size=8, **options)


def test_a_family_is_validated_by_its_own_metric_and_a_wrong_one_costs_no_step(tmp_path):
    sizes = {"dim": 16, "heads": 1, "mlp_dim": 16, "layers": 1, "horizon": 1, "batch_size": 4, "device": "cpu"}
    train = "statm_dynamics", "builtin:collisions", tmp_path
    with pytest.raises(ValueError, match="one of slot_mse"):
        statm_models.train(*train, steps=2, validation_metric="fg_ari", **sizes)
    run = statm_models.train(*train, steps=2, validate_every=1, **sizes)
    with safetensors.safe_open(tmp_path / "checkpoint-0000002.safetensors", "pt") as file:
        scores = json.loads(file.metadata()["statm"])["progress"]["scores"]
    best = statm_models.evaluate(run.checkpoint, "builtin:collisions", horizon=1, device="cpu")["slot_mse"]
    assert len(scores) == 2
    assert max(scores) == pytest.approx(-best)


def test_a_yaml_file_stands_for_the_arguments_and_flags_overrule_it(tmp_path):
    file = tmp_path / "experiment.yaml"
    lines = [f"preset: {TINY}", f"data: {SHAPES}", "size: 16", "batch-size: 2", "learning_rate: 2e-4", "steps: 50"]
    file.write_text("\r\n".join([*lines, "capacity: all", "workers: 0"]), encoding="utf-16")
    statm_json("train", "--config", file, "--steps", 1, "--out", tmp_path / "run")
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert [stored[name] for name in ("size", "batch_size", "learning_rate", "steps", "capacity")] == [
        16,
        2,
        2e-4,
        1,
        None,
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("steps: 1\nsteps: 2", "steps is given twice"),
        ("stepz: 1", "did you mean steps"),
        ("a: &a [1]\nb: *a", "alias"),
        ("steps: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        ("- steps", "NAME: VALUE"),
        ("accumulate: many", "accumulate: input should be a valid integer"),
        ("logger: mlflow", "logger"),
    ],
)
def test_a_bad_yaml_file_gets_one_line(content, cause, tmp_path):
    (tmp_path / "bad.yaml").write_text(content)
    assert_refused(
        statm("train", TINY, "--data", SHAPES, "--config", tmp_path / "bad.yaml", "--out", tmp_path / "run"), cause
    )


def test_eval_tells_variants_apart_by_their_training_settings_too(tmp_path):
    sizes = {"dim": 16, "heads": 1, "mlp_dim": 16, "layers": 1, "horizon": 1, "batch_size": 2, "steps": 1}
    variants = [
        ("statm_dynamics", 0.1, 0),
        ("statm_dynamics", 0.01, 0),
        ("statm_dynamics", 0.1, 1),
        ("slotformer", 0.1, 0),
    ]
    folders = [
        statm_models.train(
            preset, "builtin:collisions", tmp_path / str(index), learning_rate=rate, seed=seed, **sizes
        ).folder
        for index, (preset, rate, seed) in enumerate(variants)
    ]
    command = "eval", *folders, "--data", "builtin:collisions", "--horizon", 1
    found = statm_json(*command)["variants"]
    assert list(found) == ["statm_dynamics, learning_rate=0.1", "statm_dynamics, learning_rate=0.01", "slotformer"]
    both = found["statm_dynamics, learning_rate=0.1"]
    first, second = (each["slot_mse"] for each in both["each"])
    assert both["slot_mse"] == pytest.approx((first + second) / 2)
    assert both["standard_error"]["slot_mse"] == pytest.approx(abs(first - second) / 2)
    table = [line for line in statm(*command).stdout.splitlines() if line.startswith("|")]
    assert [line.split("|")[2].strip() for line in table[2:]] == ["2", "1", "1"]
    assert f"{both['slot_mse']:.4g} +- " in table[2]


def test_a_yaml_files_paths_may_start_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text("out: ~/run\nsize: 16\nbatch_size: 2\nsteps: 1")
    assert statm_json("train", TINY, "--data", SHAPES, "--config", "run.yaml")["folder"] == str(tmp_path / "run")


@pytest.mark.gpu
def test_an_own_model_trains_and_validates_on_a_gpu(tmp_path):
    model, _ = fit(tmp_path, steps=40, device="cuda", validation_data=Points(), callbacks=StopAt(None))
    assert model.weight.item() == pytest.approx(2, abs=0.1)
