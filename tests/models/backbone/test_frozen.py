"""The frozen backbone: where it comes from, what it computes, and what a state dict holds of it."""

import contextlib
import copy
import json
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from torch import nn

from statm_kernels.toolkit import Linear
from statm_models.backbone.frozen import Backbone
from tests.support.backbones import shared_tiny_vit, tiny_vit
from tests.support.pickles import MakesFolder

FRAMES = torch.rand(2, 3, 3, 16, 40, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "changes",
    [{}, {"reg_tokens": 2, "safetensors": False}, {"architecture": "vit_small_patch16_dinov3", "embed_dim": 32}],
    ids=["plain", "registers in a .bin", "rotary positions"],
)
def test_features_are_timms_patch_tokens(changes, device, tmp_path):
    folder = tiny_vit(tmp_path, **changes)
    vit = timm.create_model(f"local-dir:{folder}", pretrained=True, dynamic_img_size=True).eval()
    mean, std = (torch.tensor(vit.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    tokens = vit.forward_features((FRAMES.flatten(0, 1) - mean) / std)[:, vit.num_prefix_tokens :]
    expected = tokens.unflatten(0, (2, 3))
    after = Backbone(folder, final_norm=True).to(device)(FRAMES.to(device)).cpu()
    before = Backbone(folder).to(device)(FRAMES.to(device)).cpu()
    torch.testing.assert_close(after, expected, rtol=0, atol=5e-3 if device == "cuda" else 1e-5)
    torch.testing.assert_close(vit.norm(before), after)
    assert not torch.allclose(before, after, atol=0.01)


def test_it_is_frozen_on_our_matmul_and_leaves_the_random_stream_alone(tmp_path):
    folder = tiny_vit(tmp_path, drop_path_rate=0.5, depth=2)
    stream = torch.get_rng_state()
    backbone = Backbone(folder).train()
    assert torch.equal(torch.get_rng_state(), stream)
    assert not any(module.training for module in backbone.modules())
    assert not any(parameter.requires_grad for parameter in backbone.parameters())
    assert {type(layer) for layer in backbone.modules() if isinstance(layer, nn.Linear)} == {Linear}
    assert torch.equal(backbone(FRAMES)[1, 2], backbone(FRAMES[1, 2]))


def test_a_state_dict_holds_only_a_fingerprint_which_follows_the_weights(tmp_path):
    model = nn.Sequential(Backbone(shared_tiny_vit()))
    state = model.state_dict()
    assert list(state) == ["0.fingerprint"]
    nn.Sequential(Backbone(shutil.copytree(shared_tiny_vit(), tmp_path / "moved"))).load_state_dict(state)
    for changes in ({"seed": 1}, {"num_heads": 4}):
        with pytest.raises(ValueError, match="made with another backbone"):
            nn.Sequential(Backbone(tiny_vit(tmp_path / "other", **changes))).load_state_dict(state)


def test_it_survives_copying_pickling_and_to_empty():
    backbone = Backbone(shared_tiny_vit())
    with torch.device("meta"):
        empty = Backbone(shared_tiny_vit())
    empty.to_empty(device="cpu").load_state_dict(backbone.state_dict())
    for other in (empty, copy.deepcopy(backbone), pickle.loads(pickle.dumps(backbone))):
        assert torch.equal(other(FRAMES), backbone(FRAMES))
        assert list(other.state_dict()) == ["fingerprint"]


def test_a_folder_is_named_by_its_absolute_path(tmp_path, monkeypatch):
    folder = tiny_vit(tmp_path / "vit")
    monkeypatch.chdir(tmp_path)
    assert {Backbone(name).name for name in ("vit", "./vit/", Path("vit"), "local-dir:vit")} == {folder}


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (torch.rand(3, 16, 20), "multiple of 8"),
        (torch.rand(16, 16, 3), r"shape \[\.\.\., 3, height, width\]"),
        (torch.zeros(3, 16, 16, dtype=torch.uint8), "divide them by 255"),
    ],
)
def test_bad_frames_are_refused(frames, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Backbone(shared_tiny_vit())(frames)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit_smal", "no folder, and no model that timm knows"),
        ("/no/such/folder", "no folder, and no model that timm knows"),
        ("torch-hub:owner/repository:entry", "no folder, and no model that timm knows"),
        ("vit_small_patch14_dinov2.typo", "it has vit_small_patch14_dinov2.lvd142m"),
        ("resnet18.a1_in1k", "not a vision transformer"),
    ],
)
def test_bad_names_are_refused(name, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Backbone(name)


def test_a_damaged_or_incomplete_folder_is_named(tmp_path):
    tiny_vit(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="is not a readable timm model"):
        Backbone(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        Backbone(tmp_path)


@pytest.mark.parametrize("in_config", [False, True])
def test_a_folder_cannot_run_code(in_config, tmp_path):
    folder = Path(tiny_vit(tmp_path / "vit", safetensors=False))
    pickled = tmp_path / "other.pth" if in_config else folder / "pytorch_model.bin"
    torch.save({"weight": MakesFolder(tmp_path / "ran")}, pickled)
    if in_config:
        config = json.loads((folder / "config.json").read_text())
        config["pretrained_cfg"] |= {"file": str(pickled), "custom_load": True}
        config["model_args"] |= {"checkpoint_path": str(pickled)}
        (folder / "config.json").write_text(json.dumps(config))
    with contextlib.suppress(ValueError):
        Backbone(folder)
    assert not (tmp_path / "ran").exists()


def test_without_a_network_the_error_says_how_to_bring_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"hf download timm/vit_tiny_patch16_224\.augreg_in21k_ft_in1k --local-dir"):
        Backbone("vit_tiny_patch16_224")


def test_without_timm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModuleNotFoundError, match=r"statm-kernels\[backbone\]"):
        Backbone()
