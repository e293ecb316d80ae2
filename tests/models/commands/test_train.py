import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import statm_models
from tests.support.cli import ENVIRONMENT, assert_refused, statm, statm_json
from tests.support.recorded import DATA
from tests.support.runs import load_state_dict, train, train_command
from tests.support.small_models import SMALL_SAVI

pytest.importorskip("lightning")
from statm_models.families.savi.task import SAViTask
from statm_models.training.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("_one_thread")


def assert_same_updates(run, other, start):
    """Not for every weight: Adam turns the rounding of a gradient that is truly 0 into a whole step."""
    ours, theirs = (torch.cat([x.flatten() for x in load_state_dict(folder).values()]) for folder in (run, other))
    moved = (ours - torch.cat([x.flatten() for x in start.values()])).abs().mean()
    assert (ours - theirs).abs().mean() < 0.01 * moved
    assert ((ours - theirs).abs() < 1e-6).float().mean() > 0.95


def test_movi_in_curves_and_pictures_out(movi, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    small_pp = {"resnet_stages": [1], "transformer_layers": 1, "steps": 3, "precision": "bfloat16"}
    small_pp["encoder_layers"] = [[32, 5, 1]] * 4  # the preset's own, as a ResNet refuses a change to them
    result = statm_json(*train_command(tmp_path, "statm_savi_pp", movi, **small_pp), "--workers", 1)
    assert (result["step"], result["checkpoint"]) == (3, str(tmp_path / "model.safetensors"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss/depth")] == [1, 2, 3]
    assert events.Scalars("loss/total")[-1].value == pytest.approx(result["loss"])
    assert (events.Images("masks")[0].height, events.Images("masks")[0].width) == (6 * 16, 3 * 16)


def test_the_loss_falls(tmp_path):
    before, after = (train(tmp_path / str(steps), steps=steps, learning_rate=0.01).loss for steps in (1, 30))
    assert after < before / 5


@pytest.fixture(scope="module")
def start():
    torch.manual_seed(0)
    return statm_models.create("statm_savi_small", **SMALL_SAVI).state_dict()


def test_accumulation_and_workers_change_nothing(tmp_path, start):
    train(tmp_path / "whole")
    train(tmp_path / "parts", accumulate=2, workers=2)
    assert_same_updates(tmp_path / "whole", tmp_path / "parts", start)


def test_two_ranks_equal_one(movi, tmp_path, start):
    train(tmp_path / "one", data=movi)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = ["--nproc-per-node", "2", "-m", "statm_models", *train_command(tmp_path / "two", data=movi)]
    result = subprocess.run([*torchrun, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout.count("Trained for 4 steps")) == (0, 1), result.stderr
    assert_same_updates(tmp_path / "one", tmp_path / "two", start)


def test_a_run_that_is_stopped_and_then_killed_resumes_to_the_same_bits(tmp_path):
    settings, run = {"steps": 60, "first_slots": "gaussian", "slots": 3}, RunFolder(tmp_path / "broken")
    arguments = [sys.executable, "-m", "statm_models", *train_command(run.path, **settings), "--workers", "1"]

    def interrupt(number, every, when):
        with subprocess.Popen(
            [*arguments, "--checkpoint-every", every], env=ENVIRONMENT, start_new_session=True, stdout=subprocess.PIPE
        ) as process:
            while process.poll() is None and not when():
                time.sleep(0.002)
            os.killpg(process.pid, number)  # as a scheduler does: the loader's workers too
            return process.wait(60), process.stdout.read().decode()

    code, output = interrupt(signal.SIGTERM, "1000", run.curves.exists)
    (saved,) = run.checkpoints()
    assert (code, output.startswith("Stopped and saved")) == (128 + signal.SIGTERM, True)
    code, _ = interrupt(
        signal.SIGKILL, "1", lambda: saved not in run.checkpoints() and any(run.path.glob(".*.partial"))
    )
    assert (code, run.result.exists()) == (-signal.SIGKILL, False)
    train(run.path, **settings)
    train(tmp_path / "unbroken", **settings)
    torch.testing.assert_close(load_state_dict(run.path), load_state_dict(tmp_path / "unbroken"), rtol=0, atol=0)
    assert not list(run.path.glob(".*.partial"))


def test_soap_resumes_to_the_same_bits(tmp_path):
    settings = {"preset": "statm_savi_tiny", "steps": 14, "checkpoint_every": 11}
    train(tmp_path, **settings)
    unbroken, run = {name: x.clone() for name, x in load_state_dict(tmp_path).items()}, RunFolder(tmp_path)
    run.result.unlink()
    run.checkpoint(14).unlink()
    train(tmp_path, **settings)
    torch.testing.assert_close(load_state_dict(tmp_path), unbroken, rtol=0, atol=0)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def test_no_other_run_or_folder_is_overwritten(tmp_path, own_shards):
    run = RunFolder(tmp_path / "run")
    train(run.path, data=own_shards, steps=1)
    before, same = contents(run.path), train_command(run.path, data=own_shards, steps=1)
    assert statm_json(*same)["loss"] is None
    assert_refused(statm(*same, "--seed", 1), "another run, whose seed is 0 and not 1")
    assert_refused(statm(*train_command(run.path, steps=1)), "whose data is")
    with run.locked():
        assert_refused(statm(*same), "another process")
    assert contents(run.path) == before
    run.checkpoint(1).unlink()
    assert_refused(statm(*same), "a trained model and no checkpoint")
    assert_refused(statm(*train_command(own_shards)), "is not empty")


def test_a_non_finite_loss_stops_the_run_and_spares_its_checkpoints(tmp_path, monkeypatch):
    loss = SAViTask.loss
    with monkeypatch.context() as patch:
        patch.setattr(SAViTask, "loss", lambda *given: (loss(*given)[0] / (given[2] < 3), {}))
        result = statm(*train_command(tmp_path, steps=5), "--checkpoint-every", 2)
    assert_refused(
        result, f"step 4, whose loss is inf and gradient norm nan; the last good checkpoint is {tmp_path}", 2
    )
    assert all(x.isfinite().all() for x in load_state_dict(tmp_path).values())
    assert train(tmp_path, steps=5).step == 5


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_shard_gets_one_line(workers, own_shards, tmp_path):
    with (own_shards / "movi_a-train.tfrecord-00001-of-00002").open("r+b") as shard:
        shard.seek(9000)
        shard.write(b"damage")
    assert_refused(
        statm(*train_command(tmp_path / "run", data=own_shards), "--workers", workers), "fails its checksum", 1
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "capcity=3"], "no setting 'capcity'; did you mean capacity?"),
        (["--set", "out=x"], "no setting 'out'"),
        (["--set", "capacity"], "NAME=VALUE"),
        (["--set", "capacity=many"], "capacity: input should be a valid integer"),
        (["--set", "capacity=0"], "capacity"),
        (["--set", "max_grad_norm=-1"], "max_grad_norm"),
        (["--set", "targets=[depth]"], "need depth"),
        (["--steps", "9"], "steps is given twice"),
        (["--precision", "float8"], "precision"),
        (["--accumulate", "3"], "does not divide"),
        (["--device", "tpu"], "device"),
        (["--data", "nowhere"], "nowhere: no such file"),
        (["--data", DATA / "recorded"], "no MOVi shards, videos or folders of frames"),
        (["--weights", DATA / "flax/small_flax035"], "the weights do not fit this SAVi"),
    ],
    ids=str,
)
def test_bad_arguments_get_one_line_and_leave_no_run(arguments, cause, tmp_path):
    assert_refused(statm(*train_command(tmp_path / "run"), *arguments), cause)
    assert not contents(tmp_path)


@pytest.mark.parametrize("preset", ["statm_savi_small", "statm_savi_tiny"])
def test_own_videos_train_on_rgb_with_no_boxes(preset, tmp_path):
    pytest.importorskip("av")
    videos = shutil.copytree(DATA / "videos", tmp_path / "videos")
    arguments = train_command(tmp_path / "run", preset, videos, frames=5)
    result = statm(*arguments)
    assert (result.exit_code, "truncated_no_index.mp4: not a readable video" in result.stderr) == (0, True)
    assert "15 videos, 164 frames" in result.stderr
    config = statm_models.load(tmp_path / "run").config
    assert (config.targets, config.first_slots) == (("rgb",), "learned")


def test_windows_cover_every_frame_of_own_videos_and_padding_is_not_counted(tmp_path):
    pytest.importorskip("av")
    from statm_models.data.own_videos import OwnVideos
    from statm_models.data.video import resize_frames

    whole = resize_frames(statm_models.read_video(DATA / "videos/frames_exif"), 16, 16) / 255
    windows = OwnVideos(DATA / "videos/frames_exif", 16, 5, tmp_path)
    read = torch.stack([windows.read(index, 5, ()).video for index in range(len(windows))])
    assert torch.equal(read, torch.stack([whole[:5], whole[5:10], whole[7:]]))
    assert OwnVideos(DATA / "videos/one_frame.mp4", 16, 3, tmp_path).read(0, 3, ()).counted.tolist() == [
        True,
        False,
        False,
    ]


def test_a_missing_trainer_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "statm_models.training.loop", raising=False)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert_refused(statm(*train_command(tmp_path)), "tensorboard is not installed", 1)
