"""Lightning's callbacks do in a run what they are for, or are refused before its first step."""

import pytest
import torch
from torch import nn

from tests.support.own_task import Points, StopAt, fit

lightning = pytest.importorskip("lightning.pytorch")
safetensors = pytest.importorskip("safetensors.torch")
builtin = lightning.callbacks
VALIDATING = {"validation_data": Points(), "validate_every": 2}


@pytest.mark.parametrize(
    ("callback", "options", "cause"),
    [
        (builtin.EarlyStopping("validation"), VALIDATING, 'needs mode="max"'),
        (builtin.ModelCheckpoint(monitor="validation"), VALIDATING, 'needs mode="max"'),
        (builtin.ModelCheckpoint(monitor="val_loss"), VALIDATING, "monitors 'val_loss', but this run has loss/total"),
        (builtin.EarlyStopping("loss/total"), {}, "this run has none"),
        (builtin.ModelCheckpoint(monitor="loss/total"), {}, "this run has none"),
        (builtin.StochasticWeightAveraging(0.01), {}, "cannot be used"),
        (builtin.GradientAccumulationScheduler({0: 2}), {}, "use accumulate="),
        (builtin.Timer, {}, "must be instances"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(callback, options, cause, tmp_path):
    with pytest.raises((ValueError, TypeError), match=cause):
        fit(tmp_path, callbacks=callback, **options)
    assert not (tmp_path / "run.json").exists()


def test_a_misspelled_term_is_named_at_the_first_validation(tmp_path):
    with pytest.raises(ValueError, match="monitors 'loss/totl'"):
        fit(tmp_path, callbacks=builtin.ModelCheckpoint(monitor="loss/totl"), **VALIDATING)
    assert (tmp_path / "checkpoint-0000002.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "options", "steps"),
    [
        ({}, {}, [4]),
        ({"monitor": "validation", "mode": "max", "save_top_k": 2}, VALIDATING, [2, 4]),
        ({"monitor": "loss/total", "every_n_train_steps": 3}, {"accumulate": 2}, [3]),
    ],
)
def test_model_checkpoint_writes_its_files(arguments, options, steps, tmp_path):
    fit(tmp_path, steps=4, callbacks=builtin.ModelCheckpoint(filename="{step}", **arguments), **options)
    assert sorted(file.name for file in tmp_path.rglob("*.ckpt")) == [f"step={step}.ckpt" for step in steps]


OLD_LIGHTNING = pytest.mark.skipif(lightning.__version__ == "2.5.0", reason="its own bar fails with Rich 14.1 or later")


@pytest.mark.parametrize("bar", [builtin.TQDMProgressBar, pytest.param(builtin.RichProgressBar, marks=OLD_LIGHTNING)])
def test_an_own_callback_gets_the_batch_and_the_validations(bar, tmp_path):
    shapes = []
    validated = []

    class Watch(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, part):
            shapes.append([x.shape for x in batch])

        def on_validation_epoch_end(self, trainer, module):
            validated.append(trainer.global_step)
            module.log("slope", module.model.weight.item())

    stopping = builtin.EarlyStopping("slope", mode="max", stopping_threshold=0.3)
    fit(tmp_path, callbacks=[Watch(), stopping, bar()], **VALIDATING)
    assert shapes == [[(4, 1), (4, 1)]] * 4
    assert validated == [2, 4]


def test_a_stopped_runs_file_loads_into_the_model(tmp_path):
    model, run = fit(tmp_path, callbacks=StopAt(3))
    torch.testing.assert_close(safetensors.load_file(run.checkpoint), model.state_dict())


def test_a_stop_within_a_step_waits_for_its_end(tmp_path):
    stop = builtin.LambdaCallback(
        on_train_batch_end=lambda trainer, *hook: setattr(trainer, "should_stop", hook[3] == 2)
    )
    model, run = fit(tmp_path, nn.BatchNorm1d(1), accumulate=2, callbacks=stop)
    assert (run.step, model.num_batches_tracked) == (2, 4)
