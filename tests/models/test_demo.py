import itertools

import pytest
import torch

from statm_models import moving_shapes
from statm_models.demo import clip_frames, scenes_task
from statm_models.demo.train import train
from statm_models.savi.sampled_loss import Sample
from statm_models.training.soap import Soap
from tests.recorded import DATA


def losses(steps):
    torch.manual_seed(1)
    task = scenes_task.ScenesTask("cpu")
    return list(train(task.model, task.loss, steps))


def test_the_first_stage_binds_each_slot_to_its_box():
    """With the colour loss alone, this seed gives the background to the objects' slots."""
    torch.manual_seed(1)
    task, scenes = scenes_task.ScenesTask("cpu"), moving_shapes(16, 1)
    list(itertools.islice(train(task.model, task.loss, task.steps), int(task.steps * scenes_task._STAGES[0][0])))
    right = (task.model(scenes.video, scenes.boxes).masks.max(dim=2).indices == scenes.labels).float()
    assert right[scenes.labels > 0].mean() > 0.8
    assert right[scenes.labels == 0].mean() > 0.8


def test_a_seed_repeats_and_training_reads_no_labels(monkeypatch):
    def unlabelled(*arguments, **keywords):
        scenes = moving_shapes(*arguments, **keywords)
        return type(scenes)(scenes.video, None, scenes.boxes, None)

    first = losses(4)
    monkeypatch.setattr(scenes_task, "moving_shapes", unlabelled)
    assert losses(4) == first


def test_the_mixture_loss_is_a_negative_log_likelihood():
    masks, decoded, colours = torch.rand(1, 1, 4, 1, 9).softmax(2), torch.rand(1, 1, 4, 3, 9), torch.rand(1, 1, 1, 3, 9)
    density = torch.distributions.Normal(decoded, 0.2).log_prob(colours).sum(3, keepdim=True).exp()
    expected = -((masks * density).sum(2) * (2 * torch.pi * 0.2**2) ** 1.5).log().mean()
    torch.testing.assert_close(Sample(None, masks.log(), decoded, colours).mixture_loss(0.2)[0, 0], expected)


def test_soap_beats_adam_on_correlated_inputs():
    inputs = torch.randn(256, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
    truth = torch.randn(12, 5)

    def error(optimizer_class):
        weight = torch.zeros(12, 5, requires_grad=True)
        optimizer = optimizer_class([weight], lr=0.05)
        for _ in range(150):
            optimizer.zero_grad()
            (inputs @ (weight - truth)).square().mean().backward()
            optimizer.step()
        return (weight - truth).norm()

    assert error(Soap) < error(torch.optim.Adam) / 10


def test_a_long_clip_is_thinned_evenly(monkeypatch):
    pytest.importorskip("av")
    whole = clip_frames.read_thinned(DATA / "videos" / "h264.mp4")
    monkeypatch.setattr(clip_frames, "_MAX_FRAMES", 4)
    thinned = clip_frames.read_thinned(DATA / "videos" / "h264.mp4")
    assert torch.equal(thinned.video, whole.video[::4])
    assert (thinned.total_frames, whole.seconds_per_frame) == (12, pytest.approx(1 / 12))


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_a_blank_clip_stays_blank(level):
    assert clip_frames.emphasize_hue(torch.full((2, 3, 4, 4), level)).unique().tolist() == [pytest.approx(0.35)]
