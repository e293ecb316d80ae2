import shutil

import pytest
import torch

import statm_models
from statm_models import create, load_weights
from statm_models.families.savi.flax_layout import flax_layout
from statm_models.families.savi.published_weights import implied_config
from statm_models.families.savi.settings import SAViSettings
from statm_models.registry import PRESETS
from statm_models.training.settings import warm_cosine
from tests.support.recorded import DATA, SMALL_FLAX, load_case
from tests.support.trackers import assert_outputs_match, training_loss

msgpack = pytest.importorskip("msgpack")
from statm_models.storage.flax_file import read_flax  # noqa: E402


@pytest.mark.parametrize("name", ["small_flax035", "pp_flax035", "pp_flax051"])
def test_the_authors_files_give_their_outputs(name):
    model = statm_models.load(DATA / "flax" / name, iterations=1)
    assert not model.training
    assert_outputs_match(model, load_case(f"../flax/{name}", "expected"), 2e-5)


def test_a_savi_pp_file_says_that_it_lacks_the_iterations():
    with pytest.warns(UserWarning, match="iterations"):
        statm_models.load(DATA / "flax/pp_flax051")


def flax_shapes(model):
    return {name: place.view(place.tensor) for name, place in flax_layout(model).items()}


@pytest.mark.parametrize(
    ("preset", "variant"),
    [(name, {}) for name in PRESETS if name.endswith(("small", "medium", "large", "pp"))]
    + [
        ("statm_savi_small", variant)
        for variant in (
            {"fusion": "st"},
            {"fusion": "ts", "norm": "pre"},
            {"temporal": "as"},
            {"residual": "single"},
            {"norm": "pre", "first_slots": "centres"},
        )
    ],
    ids=str,
)
def test_shapes_give_the_preset(preset, variant):
    with torch.device("meta"):
        model = create(preset, **variant)
    assert implied_config(flax_shapes(model)) == model.config


def test_an_update_equals_the_authors():
    case, model = load_case("../flax/small_flax035", "expected"), statm_models.load(SMALL_FLAX)
    rates = [0.01 * warm_cosine(step, 2, 20) for step in range(21)]
    assert rates == pytest.approx(case.arrays["learning_rates"], abs=1e-8)
    stored, optimizer = (
        read_flax(SMALL_FLAX, "optimizer/state/param_states/"),
        torch.optim.Adam(model.parameters(), rates[6]),
    )
    for ours, theirs in (("exp_avg", "/grad_ema"), ("exp_avg_sq", "/grad_sq_ema")):
        moments = statm_models.load(SMALL_FLAX)
        named = {name.removesuffix(theirs): x for name, x in stored.items() if name.endswith(theirs)}
        load_weights(moments, {name: x for name, x in named.items() if "pos_embedding" not in name})
        for parameter, moment in zip(model.parameters(), moments.parameters(), strict=True):
            optimizer.state[parameter] |= {"step": torch.tensor(6.0), ours: moment.data}
    training_loss(model, case).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), SAViSettings.max_grad_norm)
    optimizer.step()
    updated = flax_shapes(model)
    for name in case.under("next/params/"):
        case.assert_matches(f"next/params/{name}", updated[name], 1e-5)


def test_a_runs_newest_flax_file_is_taken_by_number(tmp_path):
    shutil.copy(SMALL_FLAX, tmp_path / "ckpt-10.flax")
    (tmp_path / "ckpt-9.flax").write_bytes(b"older")
    assert statm_models.load(tmp_path, capacity=3).predictor.capacity == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALL_FLAX.read_bytes()[:5000], "not a readable Flax checkpoint"),
        (msgpack.packb({"params": {}}), "has no optimizer/target"),
        (msgpack.packb({"optimizer": {"target": {"x": 1}}}), "not an array"),
        (SMALL_FLAX.read_bytes().replace(b"SlotAttention_0", b"SlotAttention_1"), "no SAVi or STATM-SAVi model"),
    ],
    ids=range(4),
)
def test_a_bad_flax_file_is_named(content, message, tmp_path):
    (tmp_path / "ckpt-1.flax").write_bytes(content)
    with pytest.raises(ValueError, match=f"ckpt-1.flax: .*{message}"):
        statm_models.load(tmp_path)
