import pytest
import torch

from statm_kernels.slot_attention import SlotAttention
from statm_models import load_weights
from tests.recorded import case_names, load_case


@pytest.mark.parametrize("name", case_names("slot_attention"))
def test_recorded_case(name):
    case = load_case("slot_attention", name)
    layer = SlotAttention(**case.config)
    load_weights(layer, case.weights)
    slots, features = (case.tensor(key).requires_grad_() for key in ("slots", "inputs"))
    updated, masks = layer(slots, features, return_masks=True)
    updated.backward(case.tensor("cotangent"))
    case.assert_matches("updated", updated, 2e-5)
    case.assert_matches("attention", masks, 2e-5)
    case.assert_matches("grad/slots", slots.grad, 5e-5)
    case.assert_matches("grad/inputs", features.grad, 5e-5)
    case.assert_weight_gradients_match(layer, 5e-5)


def test_features_can_be_normalised_once_for_a_clip():
    layer, slots, clip = SlotAttention(8, 6, iterations=2), torch.randn(2, 3, 8), torch.randn(2, 4, 10, 6)
    torch.nn.init.normal_(layer.feature_norm.weight)
    torch.testing.assert_close(layer(slots, layer.normalize(clip)[:, 2], normalized=True), layer(slots, clip[:, 2]))


def test_masks_carry_gradients():
    layer = SlotAttention(4, 3, iterations=2).double()
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((1, 2, 4), (1, 5, 3))]
    assert torch.autograd.gradcheck(lambda *x: layer(*x, return_masks=True)[1], inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_slot_that_wins_nothing_is_finite_in_half_precision(dtype, autocast):
    case = load_case("slot_attention", "iter1_starved")
    layer, stored = SlotAttention(**case.config), torch.float32 if autocast else dtype
    load_weights(layer.to(stored), case.weights)
    slots, features = (case.tensor(key).to(stored).requires_grad_() for key in ("slots", "inputs"))
    with torch.autocast("cpu", dtype, enabled=autocast):
        updated = layer(slots, features)
    updated.sum().backward()
    assert all(x.isfinite().all() for x in (updated, slots.grad, features.grad))
    assert (updated - case.tensor("updated")).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("slots", "features", "message"),
    [((2, 3, 7), (2, 5, 6), "slots"), ((2, 3, 8), (1, 5, 6), "features"), ((2, 3, 8), (2, 6, 5), "features")],
)
def test_wrong_shapes_are_named(slots, features, message):
    with pytest.raises(ValueError, match=f"{message} must have shape"):
        SlotAttention(8, 6)(torch.zeros(slots), torch.zeros(features))


def test_no_iterations_is_refused():
    with pytest.raises(ValueError, match="iterations"):
        SlotAttention(8, 6, iterations=0)
