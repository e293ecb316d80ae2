import pytest

from statm_models import create, load_weights
from tests.support.recorded import case_names, load_case
from tests.support.trackers import assert_outputs_match, training_loss

NAMES = case_names("statm_savi")


def check(name, device):
    case = load_case("statm_savi", name)
    settings = {"capacity": case.config["predictor"]["capacity"], "iterations": case.config["corrector"]["iterations"]}
    model = create(case.config["preset"], **settings).to(device)
    load_weights(model, case.weights)
    assert_outputs_match(model, case, 2e-4, device)
    loss = training_loss(model, case, device)
    loss.backward()
    case.assert_matches("loss", loss, 2e-4)
    case.assert_weight_gradients_match(model, 1e-2)


@pytest.mark.parametrize("name", [name for name in NAMES if "small" in name])
def test_small_models_on_each_backend(name, backend, device):
    check(name, device)


@pytest.mark.parametrize("name", [name for name in NAMES if "small" not in name])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_larger_models(name, device):
    check(name, device)
