"""What `save` writes loads as the same model, and what would not is refused by name."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import statm_models
from statm_kernels import STATM
from tests.data.release import write as release
from tests.support.small_models import SMALL_SAVI

pytest.importorskip("safetensors")

FAMILIES = ["savi", "steve", "extractor", "dynamics", "aloe", "stket"]


def trained(family):
    return statm_models.load(release.HERE / f"checkpoints/{family}.safetensors")


def last_linear(model):
    """With its name, its parent and its name there."""
    name, layer = [(name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear)][-1]
    parent, _, child = name.rpartition(".")
    return name, layer, model.get_submodule(parent), child


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features)


def tie(layer, parent, child):
    layer.bias = nn.Parameter(layer.weight.detach().flatten()[: layer.out_features])


EDITS = {
    "swapped": lambda layer, parent, child: setattr(parent, child, nn.Identity()),
    "removed": lambda layer, parent, child: delattr(parent, child),
    "adapted": lambda layer, parent, child: setattr(parent, child, Adapted(layer)),
    "resized": lambda layer, *_: setattr(layer, "weight", nn.Parameter(torch.zeros(1, 99))),
    "extended": lambda layer, *_: setattr(layer, "gain", nn.Parameter(torch.ones(1))),
    "pruned": lambda layer, *_: prune.l1_unstructured(layer, "weight", 0.5),
    "parametrized": lambda layer, *_: parametrizations.weight_norm(layer),
    "hooked": lambda layer, *_: layer.register_forward_hook(lambda _, __, out: 2 * out),
    "patched": lambda layer, *_: setattr(layer, "forward", torch.relu),
    "tied": tie,
    "double": lambda layer, *_: layer.double(),
    "float8": lambda layer, *_: layer.to(torch.float8_e4m3fn),
    "meta": lambda layer, *_: layer.to("meta"),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_edited_layer_is_refused_by_name(family, edit, tmp_path):
    model = trained(family)
    name, *place = last_linear(model)
    EDITS[edit](*place)
    with pytest.raises(ValueError, match=f"was not written.*model.{name}"):
        statm_models.save(model, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("savi", lambda model: setattr(model.corrector, "iterations", 3), "corrector.iterations is 3"),
        ("savi", lambda model: setattr(model, "predictor", STATM(8, 4, 8, 8, fusion="st")), "predictor.fusion is 'st'"),
        ("savi", lambda model: setattr(model, "predictor", nn.Identity()), "predictor is a torch.*Identity"),
        ("dynamics", lambda model: setattr(model.predictor, "ages", False), "predictor.ages is False"),
        ("aloe", lambda model: setattr(model.encoder.layers[0].norm1, "eps", 1.0), "norm1.eps is 1.0"),
        ("stket", lambda model: setattr(model.heads, "sta", model.heads["skel"]), "sta.weight is tied to model.heads"),
    ],
)
def test_an_edit_that_keeps_the_shapes_is_refused(family, edit, cause, tmp_path):
    model = trained(family)
    edit(model)
    with pytest.raises(ValueError, match=cause):
        statm_models.save(model, tmp_path / "model.safetensors")


def compile_a_layer(model):
    _, layer, parent, child = last_linear(model)
    setattr(parent, child, torch.compile(layer))
    return model


def compile_forward(model):
    model.forward = torch.compile(model.forward)
    return model


def prune_for_good(model):
    layer = last_linear(model)[1]
    prune.remove(prune.identity(layer, "weight"), "weight")
    return model


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, nn.DataParallel, compile_a_layer, compile_forward, prune_for_good],
    ids=lambda wrap: wrap.__name__,
)
@pytest.mark.parametrize("family", FAMILIES)
def test_wrappers_are_left_out(family, wrap, tmp_path):
    statm_models.save(wrap(trained(family)), tmp_path / "model.safetensors")
    loaded = statm_models.load(tmp_path)
    assert torch.equal(release.output(family, loaded), release.output(family, trained(family)))


def test_a_compiled_distributed_model_is_saved(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        model = torch.compile(nn.parallel.DistributedDataParallel(trained("savi")))
        statm_models.save(model, tmp_path / "model.safetensors")
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(statm_models.load(tmp_path).state_dict(), trained("savi").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loads_as_the_same_numbers(dtype, tmp_path):
    model = trained("savi").to(dtype)
    statm_models.save(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(statm_models.load(tmp_path).state_dict(), model.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "variant",
    [
        {"decoder_strides": [2, 1], "targets": ["rgb"]},
        {"backbone": "resnet", "resnet_stages": (1,), "transformer_layers": 1},
        {"predictor": "slotformer"},
        {"predictor": "dynamics"},
        {"first_slots": "noise"},
        {"first_slots": "masks"},
    ],
    ids=str,
)
def test_a_model_that_has_run_is_saved_with_no_draw_of_a_random_number(variant, tmp_path):
    sizes = {name: x for name, x in SMALL_SAVI.items() if name != "encoder_layers"}
    model, scenes = statm_models.create("statm_savi_small", **sizes, **variant), statm_models.moving_shapes(1, 2, 16)
    hints = {"boxes": {"boxes": scenes.boxes}, "masks": {"masks": scenes.labels[:, :1] == 1}}
    model(scenes.video, **hints.get(model.config.first_slots, {})).masks.sum().backward()
    state = torch.get_rng_state()
    statm_models.save(model, tmp_path / "model.safetensors")
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(statm_models.load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
