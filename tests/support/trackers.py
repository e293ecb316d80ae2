"""Comparing a slot tracker's outputs with another run's or with recorded ones."""

import torch


def clip_of(case, device="cpu"):
    """Return a recorded case's video, first boxes and targets, with channels before height and width."""
    targets = {name: case.tensor(f"targets/{name}", device).movedim(4, 2) for name in case.config["targets"]}
    video = case.tensor("video", device).movedim(4, 2)
    first_boxes = case.tensor("boxes", device)[:, 0]
    return video, first_boxes, targets


def training_loss(model, case, device="cpu"):
    """The model's loss on a recorded case's clip."""
    video, boxes, targets = clip_of(case, device)
    return model.loss(model.track(video, boxes), targets)[0]


@torch.no_grad()
def assert_outputs_match(model, case, tolerance, device="cpu"):
    """Check each stage of a SAVi against a recorded case, which holds only every few pixels."""
    video, boxes, _ = clip_of(case, device)
    out = model(video, boxes)
    stride = case.config["pixel_stride"]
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


def assert_same_output(parts, whole):
    """Check that the outputs for consecutive chunks of a video equal those for the whole."""
    for field in ("slots", "predicted", "masks"):
        joined = torch.cat([getattr(part, field) for part in parts], dim=1)
        torch.testing.assert_close(joined, getattr(whole, field), rtol=1e-4, atol=1e-5)
