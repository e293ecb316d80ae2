"""A user's Task is trained as written, or told what is wrong with it."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import statm_models
from tests.support.cli import ENVIRONMENT
from tests.support.own_task import Fit, Points, fit
from tests.support.small_models import SMALL_STEVE

pytest.importorskip("safetensors")
from statm_models.storage.checkpoint import read_checkpoint

HELD_OUT = torch.utils.data.TensorDataset(torch.ones(5, 1), torch.arange(5.0)[:, None])


def own(**methods):
    return type("Own", (Fit,), methods)


def scores_of(run):
    return read_checkpoint(run.folder / f"checkpoint-{run.step:07}.safetensors").header.progress.scores


def held_out_loss(model):
    x, y = HELD_OUT.tensors
    return (model(x) - y).square().mean().item()


def loss_of(task, batch):
    return Fit.loss(task, batch, 0)[0]


def two_rates(task):
    return torch.optim.SGD([{"params": task.model.parameters(), "lr": 1e-5}], lr=task.settings.learning_rate)


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"loss": lambda self, batch, step: loss_of(self, batch)}, "as in: return loss, {}"),
        ({"loss": lambda self, batch, step: (self.model(batch[0]), {})}, r"'total' has shape \[4, 1\]"),
        ({"loss": lambda self, batch, step: (loss_of(self, batch), {"total": 0})}, 'named "total"'),
        ({"optimizer": lambda self: torch.optim.Adam(self.model.parameters(), lr=1e-3)}, "lr=0.001, which the setting"),
        ({"optimizer": two_rates}, "define learning_rates"),
        ({"optimizer": lambda self: torch.optim.Adam([nn.Parameter(torch.ones(1))])}, "not the model's"),
        ({"optimizer": lambda self: [Fit.optimizer(self)]}, "one optimizer"),
        ({"learning_rates": lambda self, step, scores: 0.1}, "must return a list"),
        ({"validate": lambda self, device, step: None}, "one number"),
        ({"validate": lambda self, device, step: float("nan")}, "score at step 0 is nan"),
    ],
)
def test_a_mistake_is_named_and_costs_no_step(methods, cause, tmp_path):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=cause):
        fit(tmp_path, task=own(**methods))
    assert not list(tmp_path.glob("*.safetensors"))


def test_terms_may_be_floats_and_a_score_a_tensor(tmp_path):
    task = own(
        loss=lambda self, batch, step: (loss_of(self, batch), {"weight": 0.5}),
        validate=lambda self, device, step: -torch.tensor(step),
    )
    _, run = fit(tmp_path, task=task, steps=2, validate_every=1)
    assert scores_of(run) == [-1, -2]
    with pytest.raises(ValueError, match="which validation_data would replace"):
        fit(tmp_path / "both", task=task, validation_data=HELD_OUT)


def test_gradients_are_not_clipped_unasked(tmp_path):
    class Descend(statm_models.Task):
        def loss(self, batch, step):
            return 3 * self.model.weight.sum(), {}

        def optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=self.settings.learning_rate)

    model, _ = fit(tmp_path, task=Descend, steps=1, learning_rate=1)
    assert model.weight.item() == -3


def test_a_task_for_a_family_that_validates_need_not(tmp_path):
    class Shrink(statm_models.Task):
        def loss(self, batch, step):
            return next(self.model.parameters()).square().mean(), {}

    run = statm_models.train("steve", Points(), tmp_path, task=Shrink, steps=1, device="cpu", **SMALL_STEVE)
    assert (run.step, scores_of(run)) == (1, [])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_validation_loss_counts_each_example_once(accumulate, tmp_path):
    model, run = fit(tmp_path, steps=1, validation_data=HELD_OUT, accumulate=accumulate)
    assert scores_of(run) == [pytest.approx(-held_out_loss(model))]


def test_a_run_is_not_resumed_with_other_held_out_data(tmp_path):
    fit(tmp_path, steps=1, validation_data=Points(slope=1))
    with pytest.raises(FileExistsError, match="validation_data"):
        fit(tmp_path, steps=2, validation_data=Points(slope=3))


def test_the_training_examples_are_not_taken_for_held_out_ones(tmp_path):
    options = {"validation_data": "builtin:shapes", "validation_metric": "loss", "size": 16, "steps": 1}
    with pytest.raises(ValueError, match="that of the training examples"):
        statm_models.train("statm_savi_tiny", "builtin:shapes", tmp_path, **options)


def test_the_steps_before_any_error_of_a_dataset_are_saved(tmp_path):
    class Failing(Points):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return {}[index] if self.reads > 20 else super().__getitem__(index)

    with pytest.raises(KeyError):
        fit(tmp_path, data=Failing())
    assert list(tmp_path.glob("checkpoint-*"))


def train_on_ranks(out):
    """Rank 1 alone stops the run. It then goes on, and is lengthened."""
    import lightning.pytorch as lightning

    class StopOnRank1(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, part):
            assert len(batch) == 2
            trainer.should_stop = trainer.global_rank == 1

    options = {"validation_data": HELD_OUT, "accumulate": 2}
    assert fit(out, steps=2, callbacks=StopOnRank1(), **options)[1].step == 1
    fit(out, steps=2, **options)
    fit(out, steps=3, **options)


def test_two_ranks_stop_together_and_end_as_one_does(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = [*torchrun, "--nproc-per-node", "2", "-m", __name__, str(tmp_path / "two")]
    result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    model, _ = fit(tmp_path / "one", steps=3)
    last = read_checkpoint(tmp_path / "two/checkpoint-0000003.safetensors")
    torch.testing.assert_close(last.weights, model.state_dict())
    assert last.header.progress.scores[-1] == pytest.approx(-held_out_loss(model))


if __name__ == "__main__":
    train_on_ranks(sys.argv[1])
