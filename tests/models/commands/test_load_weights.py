import numpy as np
import pytest
import torch

from statm_kernels import STATM
from statm_models import create, load_weights
from statm_models.families.savi.flax_layout import flax_layout
from tests.support.recorded import load_case

BIAS = "SpatialBroadcastDecoder_0/alpha_logits/bias"
GRID = "SpatialBroadcastDecoder_0/PositionEmbedding_0/pos_embedding"


@pytest.fixture(scope="module")
def weights():
    return load_case("statm_savi", "statm_savi_small").weights


def test_every_parameter_is_written_and_grids_are_optional(weights):
    model = create("statm_savi_small").requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    load_weights(model, {name: torch.tensor(x) for name, x in weights.items() if "pos_embedding" not in name})
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "array", "error", "message"),
    [
        (BIAS, None, ValueError, "1 missing"),
        ("Extra_0/bias", np.zeros(1), ValueError, "1 unexpected"),
        (BIAS, np.zeros(2), ValueError, r"shape \[1\], got \[2\]"),
        (BIAS, np.array([np.nan]), ValueError, "not finite"),
        (BIAS, np.array([1e300]), ValueError, "not finite"),
        (BIAS, np.array(["1"]), TypeError, "floating-point"),
        (GRID, np.zeros((1, 8, 8, 2)), ValueError, "fixed grid"),
    ],
)
def test_one_bad_array_is_named_and_nothing_is_loaded(name, array, error, message, weights):
    model = create("statm_savi_small")
    before = {key: x.clone() for key, x in model.state_dict().items()}
    arrays = {key: x for key, x in weights.items() if key != name} | ({} if array is None else {name: array})
    with pytest.raises(error, match=message) as raised:
        load_weights(model, arrays)
    assert name in str(raised.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "variant", [{"fusion": "none"}, {"fusion": "st"}, {"fusion": "ts"}, {"temporal": "as"}], ids=str
)
def test_weights_of_another_predictor_are_refused(variant, weights):
    with pytest.raises(ValueError, match=r"unexpected \(TimeSpaceTransformerBlock2_0"):
        load_weights(create("statm_savi_small", **variant), weights)


def test_another_number_of_heads_is_refused():
    arrays = {name: place.view(place.tensor) for name, place in flax_layout(STATM(heads=8)).items()}
    with pytest.raises(ValueError, match=r"\[128, 4, 32\], got \[128, 8, 16\]"):
        load_weights(STATM(heads=4), arrays)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="Linear"):
        load_weights(torch.nn.Linear(1, 1), {})
    with pytest.raises(ValueError, match="published"):
        load_weights(create("statm_savi_tiny"), {})
