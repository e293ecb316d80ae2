"""The dynamics models, and the published SlotFormer's recorded outputs."""

import pytest
import torch

from statm_models import create, load_weights
from tests.support.recorded import assert_all_match, load_case
from tests.support.small_models import SMALL_SAVI
from tests.support.trackers import assert_same_output


@pytest.mark.parametrize(
    ("preset", "count"),
    [("savi_clevrer", 1_165_700), ("slotformer", 3_224_960), ("statm_dynamics", 4_277_632), ("aloe", 2_879_427)],
)
def test_parameter_counts(preset, count):
    assert sum(p.numel() for p in create(preset).parameters() if p.requires_grad) == count


def test_slotformer():
    case = load_case("slotformer", "rollout")
    model = create("slotformer", slot_dim=12, dim=24, layers=2, heads=4, mlp_dim=40, size=16, decoder_dim=8).eval()
    load_weights(model, case.weights)
    slots = case.tensor("in/slots")
    losses, predicted = model.losses(slots, case.tensor("in/video")[:, 6:] / 2 + 0.5), model.rollout(slots[:, :6], 10)
    sum(losses.values()).backward()
    case.assert_weight_gradients_match(model, 1e-4, "grad/")
    masks, frames = model.decode(predicted)
    found = {"slots": predicted, "recon": 2 * frames - 1, "masks": masks, "slot_loss": losses["slots"]}
    extension = model.extension(case.tensor("in/observed")[None], 32)[0]
    assert_all_match(case, found | {"image_loss": losses["image"], "extension": extension})


def test_the_benchmarks_lean_slotformer_is_slotformer():
    from statm_kernels.diagnostics.bench.suites.dynamics import lean_rollout, lean_step

    model, clip = create("slotformer", size=None).predictor.eval(), torch.randn(2, 6, 3, 128)
    torch.testing.assert_close(lean_rollout(lean_step, model, clip, 3), model.rollout(clip, 3), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("predictor", ["dynamics", "slotformer"])
def test_either_dynamics_model_is_a_predictor_for_savi(predictor):
    model, video = (
        create("statm_savi_small", **SMALL_SAVI, predictor=predictor, capacity=2),
        torch.rand(2, 5, 3, 16, 16),
    )
    boxes = torch.rand(2, 3, 4).sort(2).values
    whole = model(video, boxes)
    whole.targets["flow"].sum().backward()
    assert all(p.grad is not None for p in model.predictor.parameters())
    with torch.no_grad():
        first = model(video[:, :3], boxes)
    assert_same_output([first, model(video[:, 3:], state=first.state.detach())], whole)
