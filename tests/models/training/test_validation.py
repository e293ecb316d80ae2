"""No training is lost to a validation, or to an example that cannot be read."""

import signal
import subprocess
import sys

import pytest
import torch

import statm_models
from tests.support.cli import ENVIRONMENT, as_options
from tests.support.runs import train
from tests.support.small_models import SMALL_STEVE

pytest.importorskip("lightning")
from statm_models.families.steve.task import STEVETask
from statm_models.storage.checkpoint import Progress, read_checkpoint, write_checkpoint
from statm_models.training.order import Order
from statm_models.training.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("_one_thread")
# Of the four videos, two train and two validate: after steps 2 and 4, in two batches.
SETTINGS = SMALL_STEVE | {
    "size": 16,
    "frames": 4,
    "batch_size": 6,
    "steps": 4,
    "warmup_steps": 1,
    "validation_share": 0.5,
}
SETTINGS |= {"train_share": 0.5}


def train_steve(movi, out):
    return statm_models.train("steve", movi, out, device="cpu", **SETTINGS)


def last_checkpoint(folder):
    return read_checkpoint(RunFolder(folder).checkpoints()[-1])


@pytest.fixture(scope="module")
def unbroken(movi, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    folder = train_steve(movi, tmp_path_factory.mktemp("unbroken")).folder
    torch.set_num_threads(threads)
    return folder


def assert_ends_alike(folder, unbroken):
    assert last_checkpoint(folder).header.progress == last_checkpoint(unbroken).header.progress
    assert (folder / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


@pytest.mark.parametrize("step", [2, 4])
def test_a_run_that_dies_in_a_validation_goes_on_with_it(step, movi, unbroken, tmp_path, monkeypatch):
    validate = STEVETask.validate

    def die(task, device, at):
        if at == step:
            raise MemoryError
        return validate(task, device, at)

    with monkeypatch.context() as patch:
        patch.setattr(STEVETask, "validate", die)
        with pytest.raises(MemoryError):
            train_steve(movi, tmp_path)
    assert last_checkpoint(tmp_path).header.progress.step == step
    assert train_steve(movi, tmp_path).checkpoint == tmp_path / "model.safetensors"
    assert_ends_alike(tmp_path, unbroken)


def test_a_stop_does_not_wait_for_a_validation(movi, unbroken, tmp_path, monkeypatch):
    loss = STEVETask.loss

    def stop_at_the_last_step(task, batch, step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        return loss(task, batch, step)

    with monkeypatch.context() as patch:
        patch.setattr(STEVETask, "loss", stop_at_the_last_step)
        run = train_steve(movi, tmp_path)
    assert (run.step, run.stop_signal) == (4, signal.SIGTERM)
    assert len(last_checkpoint(tmp_path).header.progress.scores) == 1
    train_steve(movi, tmp_path)
    assert_ends_alike(tmp_path, unbroken)


def test_two_ranks_share_a_validation_and_get_the_score_of_one(movi, unbroken, tmp_path):
    waiting = last_checkpoint(unbroken).header.progress
    (tmp_path / "run.json").write_bytes((unbroken / "run.json").read_bytes())
    model, checkpoint = statm_models.load(RunFolder(unbroken).checkpoint(4)), last_checkpoint(unbroken)
    progress = Progress(4, waiting.scores[:1], awaits_validation=True)
    write_checkpoint(
        model, RunFolder(tmp_path).checkpoint(4), family="steve", progress=progress, optimizer=checkpoint.optimizer
    )

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = ["train", "steve", "--data", str(movi), "--out", str(tmp_path), "--device", "cpu", *as_options(SETTINGS)]
    arguments = [*torchrun, "--nproc-per-node", "2", "-m", "statm_models", *command]
    result = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert last_checkpoint(tmp_path).header.progress.scores == pytest.approx(waiting.scores, rel=1e-6)


def test_the_steps_before_an_unreadable_example_are_saved(tmp_path, monkeypatch):
    batch = Order.batch
    with monkeypatch.context() as patch:
        patch.setattr(Order, "batch", lambda order, part: batch(order, part) if part < 3 else int("unreadable"))
        with pytest.raises(ValueError, match="unreadable"):
            train(tmp_path / "broken")
    assert last_checkpoint(tmp_path / "broken").header.progress.step == 3
    assert train(tmp_path / "broken").loss == train(tmp_path / "unbroken").loss
