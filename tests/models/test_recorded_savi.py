import pytest
import torch

from statm_models import create, load_weights
from tests.recorded import case_names, load_case


@pytest.mark.parametrize("name", case_names("statm_savi"))
def test_recorded_case(name, backend, device):
    case = load_case("statm_savi", name)
    model = create(case.config["preset"], capacity=case.config["predictor"]["capacity"]).to(device)
    load_weights(model, case.weights)
    video, boxes = case.tensor("video", device).movedim(4, 2), case.tensor("boxes", device)[:, 0]
    out = model(video, boxes)
    flow = out.targets["flow"].movedim(2, 4)
    loss = (flow - case.tensor("targets/flow", device)).square().sum() / len(video)
    loss.backward()

    stride = case.config["pixel_stride"]
    with torch.no_grad():
        outputs = {
            "initial_slots": model.initial_slots(video, boxes)[0],
            "features": model.encoder(video)[:, :, :: case.config["feature_stride"]],
            "slots": out.slots,
            "predicted": out.predicted,
            "alphas": out.masks[..., ::stride, ::stride],
            "flow": flow[:, :, ::stride, ::stride],
            "loss": loss,
        }
    for key, got in outputs.items():
        case.assert_matches(key, got, 2e-4)
    assert (out.masks.argmax(dim=2).cpu() == case.tensor("segmentations")).float().mean() >= 0.999
    case.assert_weight_gradients_match(model, 1e-2)
