import pytest
import torch

from statm_models import create, load_weights
from tests.recorded import case_names, load_case

NAMES = case_names("statm_savi")


def clip_of(case, device="cpu"):
    targets = {name: case.tensor(f"targets/{name}", device).movedim(4, 2) for name in case.config["targets"]}
    return case.tensor("video", device).movedim(4, 2), case.tensor("boxes", device)[:, 0], targets


def training_loss(model, case, device="cpu"):
    video, boxes, targets = clip_of(case, device)
    return model.loss(model.track(video, boxes), targets)[0]


@torch.no_grad()
def assert_outputs_match(model, case, tolerance, device="cpu"):
    video, boxes, _ = clip_of(case, device)
    out, stride = model(video, boxes), case.config["pixel_stride"]
    outputs = {
        "initial_slots": model.initial_slots(video, boxes)[0],
        "features": model.encoder(video)[:, :, :: case.config["feature_stride"]],
        "slots": out.slots,
        "predicted": out.predicted,
        "alphas": out.masks[..., ::stride, ::stride],
        **{name: x.movedim(2, 4)[:, :, ::stride, ::stride] for name, x in out.targets.items()},
    }
    for key, got in outputs.items():
        case.assert_matches(key, got, tolerance)
    assert (model.labels(out).cpu() == case.tensor("segmentations")).float().mean() >= 0.999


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
