"""SlotContrast against what the authors' model returned, as a tracker, and in checkpoints."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import statm_models
from statm_models.commands.load_weights import published_layout
from statm_models.families.slotcontrast.contrast import contrast_loss
from tests.support.backbones import shared_tiny_vit, tiny_vit
from tests.support.pickles import MakesFolder
from tests.support.recorded import load_case
from tests.support.small_models import SMALL_SLOTCONTRAST

PREDICTORS = pytest.mark.parametrize("predictor", ["transformer", "statm", "none"])
VIDEO = torch.rand(2, 4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
GUESSES = "ignore:.*does not record every setting"


def small(**changes):
    return statm_models.create("slotcontrast", **SMALL_SLOTCONTRAST | {"backbone": shared_tiny_vit()} | changes)


def assert_matches_recorded(case, model, features):
    tracks = model.track_features(features, return_attention=True)
    masks, decoded = model.decoder(tracks.slots)
    losses = {"features": model.feature_loss(tracks.slots, features), "contrast": contrast_loss(tracks.slots, 0.1)}
    losses["total"] = losses["features"] + 0.5 * losses["contrast"]
    losses["total"].backward()
    outputs = {"slots": tracks.slots, "predicted": tracks.predicted, "attention": tracks.attention.flatten(3)}
    outputs |= {"masks": masks, "reconstruction_every_8th_channel": decoded[..., ::8]}
    for name, got in (outputs | {f"loss/{name}": loss for name, loss in losses.items()}).items():
        case.assert_matches(name, got, 1e-4)
    layout = published_layout(model)
    for name, recorded in case.under("grad/").items():
        got = layout[name].view(layout[name].tensor.grad).cpu()
        assert (got - torch.tensor(recorded)).norm() <= 2e-3 * torch.tensor(recorded).norm() + 1e-6, name


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_recorded_case_from_features(device, tmp_path):
    case = load_case("slotcontrast", "from_features")
    backbone = tiny_vit(tmp_path, embed_dim=384, patch_size=14, img_size=28)
    sizes = {name: case.config[name] for name in ("size", "slots", "dim")}
    sizes["decoder_dims"] = [case.config["decoder_dim"]] * 3
    model = statm_models.create("slotcontrast", backbone=backbone, **sizes).to(device)
    statm_models.load_weights(model, case.weights)
    assert_matches_recorded(case, model, case.tensor("features", device))


def test_the_recorded_case_from_video():
    """Downloads DINOv2 S/14."""
    case = load_case("slotcontrast", "from_video")
    model = statm_models.create("slotcontrast", slots=11, size=112)
    statm_models.load_weights(model, case.weights)
    video = case.tensor("video")
    features = model.encoder.backbone(video)
    case.assert_matches("features_every_8th_channel", features[..., ::8], 1e-4)
    assert_matches_recorded(case, model, features)
    with torch.no_grad():
        out = model(video)
    case.assert_matches("slots", out.slots, 1e-4)
    enlarged = functional.interpolate(case.tensor("masks").view(6, 11, 8, 8), 112, mode="bilinear")
    torch.testing.assert_close(out.masks.flatten(0, 1), enlarged, rtol=0, atol=1e-4)
    case.assert_matches("reconstruction_every_8th_channel", out.targets["features"].flatten(3).mT[..., ::8], 1e-4)


@PREDICTORS
@pytest.mark.parametrize("grad", [False, True])
def test_chunks_give_the_whole_clips_result(predictor, grad):
    model = small(predictor=predictor)
    with torch.set_grad_enabled(grad):
        whole = model(VIDEO)
        rest = model(VIDEO[:, 1:], state=model(VIDEO[:, :1]).state)
        assert torch.equal(model.labels(model.track(VIDEO)), whole.masks.max(dim=2).indices)
    assert whole.masks.shape == (2, 4, 3, 32, 32)
    torch.testing.assert_close(rest.masks, whole.masks[:, 1:])
    assert torch.equal(whole.predicted, whole.slots) == (predictor == "none")


def test_a_seed_gives_the_same_weights_outside_any_predictor():
    def weights(predictor):
        torch.manual_seed(0)
        return {name: x for name, x in small(predictor=predictor).state_dict().items() if "predictor" not in name}

    for predictor in ("statm", "transformer"):
        torch.testing.assert_close(weights(predictor), weights(None), rtol=0, atol=0)


def test_padding_frames_take_no_part_in_the_contrast():
    slots = torch.randn(3, 4, 2, 8)
    counted = torch.ones(3, 4, dtype=torch.bool)
    torch.testing.assert_close(contrast_loss(slots, 0.1, counted), contrast_loss(slots, 0.1))
    counted[2] = False
    counted[:, 3] = False
    torch.testing.assert_close(contrast_loss(slots, 0.1, counted), contrast_loss(slots[:2, :3], 0.1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"size": 36}, "multiple of 8"),
        ({"heads": 3}, "heads must divide dim"),
        ({"capacity": 3}, "no effect"),
        ({"decoder_dims": 64}, "list of hidden sizes"),
        ({"predictor": "lstm"}, "predictor"),
    ],
)
def test_bad_settings_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        small(**changes)


def test_it_takes_no_boxes():
    with pytest.raises(ValueError, match="takes no boxes"):
        small()(VIDEO, torch.rand(2, 2, 4))


@PREDICTORS
def test_a_checkpoint_names_its_backbone_and_notices_another(predictor, tmp_path):
    folder = tiny_vit(tmp_path / "vit")
    model = small(backbone=folder, predictor=predictor)
    file = tmp_path / "model.safetensors"
    statm_models.save(model, file)
    assert [name for name in load_file(file) if "backbone" in name] == ["encoder.backbone.fingerprint"]
    assert torch.equal(statm_models.load(file)(VIDEO).masks, model(VIDEO).masks)

    moved = shutil.move(tmp_path / "vit", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="Set backbone"):
        statm_models.load(file)
    tiny_vit(folder, seed=1)
    with pytest.raises(ValueError, match=r"model\.safetensors.*made with another backbone"):
        statm_models.load(file)
    assert torch.equal(statm_models.load(file, backbone=moved)(VIDEO).masks, model(VIDEO).masks)


def test_a_small_checkpoint_may_name_a_large_backbone(tmp_path):
    model = small(backbone=tiny_vit(tmp_path / "vit", embed_dim=768), projection_dim=8)
    statm_models.save(model, tmp_path / "model.safetensors")
    assert statm_models.load(tmp_path / "model.safetensors").config == model.config


@pytest.mark.parametrize(
    "edit",
    [
        lambda vit: vit.pos_embed.data.add_(0.01),
        lambda vit: setattr(vit.blocks[0], "mlp", nn.Identity()),
        lambda vit: vit.blocks[0].register_forward_hook(lambda _, __, out: 2 * out),
    ],
    ids=["tuned", "swapped", "hooked"],
)
def test_a_model_with_an_edited_backbone_is_not_saved(edit, tmp_path):
    model = small()
    statm_models.save(small().bfloat16(), tmp_path / "rounded.safetensors")
    edit(model.encoder.backbone.vit)
    with pytest.raises(ValueError, match=r"was not written.*model\.encoder\.backbone"):
        statm_models.save(model, tmp_path / "model.safetensors")


def authors_checkpoint(model, path, **more):
    """With the entries that Lightning writes for their trainer."""
    weights = {name: place.view(place.tensor).detach() for name, place in published_layout(model).items()}
    del weights["encoder.module.backbone.model.norm.weight"], weights["encoder.module.backbone.model.norm.bias"]
    torch.save({"epoch": 0, "global_step": 5, "state_dict": weights, "lr_schedulers": [{}], **more}, path)
    return path


@pytest.mark.filterwarnings(GUESSES)
@pytest.mark.parametrize("predictor", ["transformer", "none"])
def test_the_authors_checkpoint_loads_with_its_own_backbone_only(predictor, tmp_path):
    model = small(predictor=predictor)
    file = authors_checkpoint(model, tmp_path / "step=5.ckpt")
    loaded = statm_models.load(file, backbone=shared_tiny_vit())
    assert loaded.config == model.config
    assert torch.equal(loaded(VIDEO).masks, model(VIDEO).masks)
    with pytest.raises(FileNotFoundError, match=r"a ViT of width 16 with patches of 8.*Set backbone"):
        statm_models.load(file)
    with pytest.raises(ValueError, match="set backbone to the one that these weights were trained with"):
        statm_models.load(file, backbone=tiny_vit(tmp_path / "other", seed=1))


def test_the_authors_checkpoint_runs_no_code(tmp_path):
    file = authors_checkpoint(small(), tmp_path / "model.ckpt", callbacks=MakesFolder(tmp_path / "ran"))
    with pytest.raises(ValueError, match="more than tensors"):
        statm_models.load(file)
    assert not (tmp_path / "ran").exists()


def test_videosaur_is_refused_by_name(tmp_path):
    names = ("initializer.log_std", "processor.module.corrector.to_q.weight")
    torch.save({"state_dict": dict.fromkeys(names, torch.zeros(1))}, tmp_path / "model.ckpt")
    with pytest.raises(ValueError, match="holds VideoSAUR"):
        statm_models.load(tmp_path / "model.ckpt")
