import pytest
import torch

from statm_models import create, load, train
from statm_models.commands.demo import clip
from tests.support.recorded import DATA

CLIP = DATA / "videos" / "h264.mp4"


def test_own_videos_get_the_recipe_for_natural_footage(tmp_path):
    config = load(train("statm_savi_tiny", CLIP, tmp_path / "a", steps=2, size=16).checkpoint).config
    assert (config.first_slots, config.slots, config.anchor, config.emphasize_hue) == ("learned", 10, 0.5, True)
    noisy = train("statm_savi_tiny", CLIP, tmp_path / "b", steps=2, size=16, first_slots="noise")
    assert load(noisy.checkpoint).config.anchor == 0
    with pytest.raises(ValueError, match="augment=True would have no effect"):
        train("statm_savi_tiny", "builtin:shapes", tmp_path / "c", steps=2, augment=True)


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
