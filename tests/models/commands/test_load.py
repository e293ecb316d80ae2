"""Whole state dicts of the published PyTorch classes, with their constants, as their trainers save them."""

import warnings

import pytest
import torch
from torch.nn.utils import parametrize, prune

import statm_models
from statm_kernels import STATM
from statm_models import create, load_weights
from statm_models.families.savi.flax_layout import flax_layout
from statm_models.storage import flax_file
from tests.support.recorded import load_case
from tests.support.small_models import SMALL_STEVE

# By preset: its recorded case, the settings that shapes tell, and those that they do not.
MODELS = {
    "steve": (
        ("steve", "model"),
        SMALL_STEVE,
        {"slots": 5, "iterations": 2, "heads": 4, "decoder_heads": 2},
    ),
    "savi_clevrer": (
        ("slotformer", "savi"),
        {"slots": 4, "dim": 12, "slot_mlp_dim": 20, "cnn_dim": 8, "feature_dim": 10, "decoder_dim": 8},
        {"iterations": 2},
    ),
    "slotformer": (
        ("slotformer", "rollout"),
        {"slot_dim": 12, "dim": 24, "layers": 2, "mlp_dim": 40, "decoder_dim": 8},
        {"heads": 4, "stride": 2, "size": 16},
    ),
    "aloe": (
        ("aloe", "model"),
        {"slot_dim": 10, "embedding_dim": 4, "heads": 4, "layers": 2, "mlp_dim": 40, "answer_dim": 12},
        {"frames": 4, "slot_count": 3, "stride": 5, "question_words": 7, "choice_words": 5},
    ),
}


def state_dict(preset):
    case = load_case(*MODELS[preset][0])
    state = {name: torch.tensor(x) for name, x in (case.weights | case.under("fixed/")).items()}
    if preset == "steve":
        future = torch.arange(64)[:, None] < torch.arange(64)
        state |= {f"steve_decoder.tf.blocks.{number}.self_attn_mask": future for number in range(2)}
    if preset == "savi_clevrer":
        y, x = torch.meshgrid(*[torch.arange(64) / 63] * 2, indexing="ij")
        state["encoder_pos_embedding.grid"] = torch.stack([y, x, 1 - y, 1 - x], dim=2)[None]
        state["prior_slot_layer.0.weight"] = torch.randn(12, 12)
    return state


def created(preset):
    _, told, untold = MODELS[preset]
    return create(preset, **told | untold)


@pytest.mark.parametrize("preset", MODELS)
def test_a_whole_state_dict_loads_however_it_was_saved(preset, tmp_path):
    state, expected, model = state_dict(preset), created(preset), created(preset)
    load_weights(expected, load_case(*MODELS[preset][0]).weights)
    load_weights(model, {name: x.half() if x.is_floating_point() else x for name, x in state.items()})
    load_weights(model, state)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    parallel = {f"module.{name}": x for name, x in state.items()}
    for content in (state, {"model": state, "best_val_loss": 1.5}, {"state_dict": parallel, "it": 3}):
        torch.save(content, tmp_path / "model.pth")
        with warnings.catch_warnings(action="error"):
            loaded = statm_models.load(tmp_path / "model.pth", **MODELS[preset][2])
        assert loaded.config == expected.config
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("preset", MODELS)
def test_other_constants_are_refused(preset):
    state, model = state_dict(preset), created(preset)
    constants = state.keys() - load_case(*MODELS[preset][0]).weights.keys() - {"prior_slot_layer.0.weight"}
    assert constants
    for name in constants:
        with pytest.raises(ValueError, match=f"{name} is not the fixed"):
            load_weights(model, state | {name: state[name].flip(-1)})


def test_guessed_settings_are_named(tmp_path):
    torch.save(state_dict("steve"), tmp_path / "best_model.pt")
    with pytest.warns(UserWarning, match="using iterations=2, heads=4, decoder_heads=4"):
        statm_models.load(tmp_path / "best_model.pt", slots=5)


@pytest.mark.parametrize("fusion", ["none", "st", "ts", "t+s"])
def test_a_flax_file_says_when_it_does_not_tell_the_norm(fusion, tmp_path, monkeypatch):
    layout = flax_layout(create("statm_savi_small", fusion=fusion, norm="pre"))
    arrays = {name: place.view(place.tensor).detach().numpy() for name, place in layout.items()}
    monkeypatch.setattr(flax_file, "read_flax", lambda _: arrays)
    (file := tmp_path / "ckpt-1.flax").touch()
    overrides = {}
    if fusion in ("none", "st"):
        with pytest.warns(UserWarning, match="using norm=post"):
            statm_models.load(file)
        overrides = {"norm": "pre"}
    with warnings.catch_warnings(action="error"):
        assert statm_models.load(file, **overrides).config.norm == "pre"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda layer: prune.identity(layer, "weight"), "pruned"),
        (lambda layer: parametrize.register_parametrization(layer, "weight", torch.nn.Tanh()), "parametrized"),
        (lambda layer: layer.to("meta"), "meta device"),
    ],
)
def test_weights_are_not_copied_where_they_would_be_lost(edit, cause):
    block = STATM()
    arrays = {name: place.view(place.tensor) for name, place in flax_layout(STATM()).items()}
    edit(block.attention.space_out)
    with pytest.raises(ValueError, match=cause):
        load_weights(block, arrays)
