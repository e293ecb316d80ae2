import pytest
import torch
from torch.nn import functional

from statm_kernels import RingMemory
from statm_models.families.discovery.clustering import kmeans
from statm_models.families.discovery.config import DiscoveryConfig
from statm_models.families.discovery.edges import labels_along_edges
from statm_models.families.discovery.encoder import patch_grid
from statm_models.families.discovery.model import Discovery
from statm_models.families.discovery.recall import remember


def test_recall_is_the_weighted_mean_of_what_the_ring_holds():
    values = torch.randn(7, 3, 70)
    weights = torch.rand(7, 3) + 0.1
    memory = RingMemory(4)
    for frame in range(7):
        recalled, memory = remember(memory, values[frame], weights[frame], half_life=2)
        held = slice(max(frame - 3, 0), frame + 1)
        shares = (weights * 0.5 ** ((frame - torch.arange(7)) / 2)[:, None])[held]
        torch.testing.assert_close(recalled, torch.einsum("tn,tnd->nd", shares / shares.sum(0), values[held]))


def test_kmeans_finds_small_clusters_and_survives_too_many_centres():
    points = torch.eye(8)[[0] * 500 + [1] * 20 + [2] * 3]
    for count in (3, 6):
        centres = kmeans(points, count)
        torch.testing.assert_close((centres @ points.T).amax(dim=0), torch.ones(len(points)))
        torch.testing.assert_close(centres.norm(dim=1), torch.ones(count))


def test_labels_follow_an_edge_that_patches_cannot():
    inside = (torch.arange(200)[:, None] - 93) ** 2 + (torch.arange(300) - 161) ** 2 < 55**2
    pixels = torch.where(inside, 200, 60).to(torch.uint8).expand(3, -1, -1)
    # A ViT gives an object every patch that it touches.
    coarse = functional.adaptive_max_pool2d(inside[None].float(), (10, 15))[0]
    labels = labels_along_edges(torch.stack([1 - coarse, coarse]), pixels)
    assert (labels != inside).sum() < 20


@pytest.mark.parametrize(
    ("size", "grid"), [((480, 854), (21, 37)), ((1, 1), (28, 28)), ((1, 9000), (1, 780)), ((9000, 1), (780, 1))]
)
def test_the_grid_keeps_the_aspect_ratio_and_the_cost(size, grid):
    assert patch_grid(*size, 780) == grid


def test_an_ambiguous_patch_goes_to_the_group_that_the_memory_saw_there(tmp_path):
    pytest.importorskip("timm")
    from tests.support.backbones import tiny_vit

    model = Discovery(DiscoveryConfig(slots=2, backbone=tiny_vit(tmp_path)))
    clear = torch.eye(16)[(torch.arange(16) >= 10).long()].expand(8, -1, -1)
    model.fit(clear[None])
    pixels = torch.zeros(3, 32, 64, dtype=torch.uint8)
    blurred = functional.normalize(torch.eye(16)[:2].sum(dim=0), dim=0).expand(8, 16, -1)
    alone = model.step(pixels, blurred, None).attention
    torch.testing.assert_close(alone, torch.full_like(alone, 0.5))
    remembered = model.step(pixels, blurred, model.step(pixels, clear, None).state).attention
    assert remembered[0, :, :7].min() > 0.7
    assert remembered[1, :, 13:].min() > 0.7


def test_equal_centres_do_not_hide_look_alikes(tmp_path):
    pytest.importorskip("timm")
    from tests.support.backbones import tiny_vit

    model = Discovery(DiscoveryConfig(slots=4, backbone=tiny_vit(tmp_path)))
    kinds = torch.zeros(12, 24, dtype=torch.int64)
    kinds[2:10, 2:10] = kinds[2:10, 14:22] = 1
    model.fit(torch.eye(16)[kinds][None])
    assert model.group_of_slot.tolist() == [0, 1, 1, -1]
