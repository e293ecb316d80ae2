import pytest
import torch


def test_lpips_is_zero_for_equal_frames_and_sees_past_the_range(monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    from statm_models.metrics.frames import lpips_scorer

    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: torch.nn.ModuleDict({"features": layers}))
    frames = torch.rand(1, 3, 32, 32).round()
    same, beyond = lpips_scorer(torch.device("cpu"))(frames.repeat(2, 1, 1, 1), torch.cat([frames, 3 * frames]))
    assert same == 0 < beyond
