import pytest
import torch

from statm_models.families.savi.recolor import emphasize_hue


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_a_blank_clip_stays_blank(level):
    assert emphasize_hue(torch.full((2, 3, 4, 4), level)).unique().tolist() == [pytest.approx(0.35)]


def test_each_frame_is_recolored_alone_so_that_chunks_equal_one_call():
    video = torch.rand(2, 3, 3, 16, 16)
    torch.testing.assert_close(emphasize_hue(video)[1, 2], emphasize_hue(video[1, 2]))
