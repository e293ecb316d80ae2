import pytest
import torch

from statm_models import create, load, moving_shapes, train
from statm_models.commands.demo import clip
from statm_models.data import scenes as scenes_module
from statm_models.families.savi import task as savi_task
from statm_models.families.savi.recolor import emphasize_hue
from statm_models.families.savi.sampled_loss import Sample
from statm_models.presets import PRESETS
from statm_models.training.order import Order
from statm_models.training.soap import Soap
from tests.recorded import DATA

CLIP = DATA / "videos" / "h264.mp4"


def test_the_opening_binds_each_slot_to_its_box(tmp_path, monkeypatch):
    """With the colour loss alone, many seeds give the background to the objects' slots."""
    monkeypatch.setattr(savi_task, "OPENING", 1.0)
    monkeypatch.setattr("statm_models.families.savi.sampled_loss.OPENING", 1.0)
    model = load(train("statm_savi_tiny", "builtin:shapes", tmp_path, steps=300, seed=1).checkpoint)
    scenes = moving_shapes(16, 1)
    right = (model(scenes.video, scenes.boxes).masks.max(dim=2).indices == scenes.labels).float()
    assert right[scenes.labels > 0].mean() > 0.8
    assert right[scenes.labels == 0].mean() > 0.8


def test_a_seed_repeats_and_training_reads_no_labels(tmp_path, monkeypatch):
    read = scenes_module.Shapes.read
    first = train("statm_savi_tiny", "builtin:shapes", tmp_path / "a", steps=4, size=16)
    monkeypatch.setattr(scenes_module.Shapes, "read", lambda *arguments: read(*arguments)._replace(labels=None))
    assert train("statm_savi_tiny", "builtin:shapes", tmp_path / "b", steps=4, size=16).loss == first.loss


def test_clips_grow_with_the_step_however_a_batch_is_split(tmp_path):
    model, settings = create("statm_savi_tiny", size=16), PRESETS["statm_savi_tiny"].settings
    examples = savi_task.SAViTask(model, settings, "builtin:shapes", tmp_path, torch.device("cpu")).examples
    for step, frames in [(0, 1), (215, 1), (216, 6), (1079, 6), (1080, 12)]:
        whole = Order(examples, 0, 8).batch(step)["video"]
        second_half = Order(examples, 0, 8, first_step=step, accumulate=2).batch(1)["video"]
        assert whole.shape[1] == frames
        assert torch.equal(whole[4:], second_half)


def test_own_videos_get_the_recipe_for_natural_footage(tmp_path):
    config = load(train("statm_savi_tiny", CLIP, tmp_path / "a", steps=2, size=16).checkpoint).config
    assert (config.first_slots, config.slots, config.anchor, config.emphasize_hue) == ("learned", 10, 0.5, True)
    noisy = train("statm_savi_tiny", CLIP, tmp_path / "b", steps=2, size=16, first_slots="noise")
    assert load(noisy.checkpoint).config.anchor == 0
    with pytest.raises(ValueError, match="augment=True would have no effect"):
        train("statm_savi_tiny", "builtin:shapes", tmp_path / "c", steps=2, augment=True)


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


@torch.no_grad()
def test_a_long_clip_is_tracked_whole_and_thinned_evenly(monkeypatch):
    model = create("statm_savi_tiny", first_slots="learned", size=16).eval()
    whole = clip.segment_clip(model, CLIP)
    monkeypatch.setattr(clip, "_MAX_FRAMES", 4)
    thinned = clip.segment_clip(model, CLIP)
    assert torch.equal(thinned.video, whole.video[:, ::4])
    assert torch.equal(thinned.labels, whole.labels[:, ::4])
    assert "3 frames shown, of 12" in thinned.summary
    assert whole.seconds_per_frame == pytest.approx(1 / 12)


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_a_blank_clip_stays_blank(level):
    assert emphasize_hue(torch.full((2, 3, 4, 4), level)).unique().tolist() == [pytest.approx(0.35)]


def test_each_frame_is_recolored_alone_so_that_chunks_equal_one_call():
    video = torch.rand(2, 3, 3, 16, 16)
    torch.testing.assert_close(emphasize_hue(video)[1, 2], emphasize_hue(video[1, 2]))
