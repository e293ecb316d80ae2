"""The released STKET's recorded outputs. The model is built once, as its weights take seconds to draw."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from statm_models import Detections, create, load_weights
from statm_models.families.stket.config import STKETConfig
from statm_models.families.stket.knowledge import count_knowledge, likely_causes
from statm_models.families.stket.labelling import label, merge_detections
from statm_models.families.stket.losses import GROUPS, predicate_losses
from statm_models.families.stket.pairs import box_masks
from statm_models.families.stket.published_weights import stket_layout
from tests.support.recorded import load_case

INPUTS = ("features", "union_features", "boxes", "box_frame", "labels", "pairs")


def detections(case, prefix, **changes):
    return Detections(**{name: case.tensor(prefix + name) for name in INPUTS if name not in changes} | changes)


def assert_outputs_match(model, out, case, prefix, rows=slice(None)):
    assert case.under(f"{prefix}hidden/")
    for name in case.under(f"{prefix}hidden/"):
        case.assert_matches(f"{prefix}hidden/{name}", out.hidden[name][rows, ::16], 1e-4)
    for name in case.under(f"{prefix}scores/"):
        case.assert_matches(f"{prefix}scores/{name}", model.scores_from(out.logits[name][rows]), 1e-4)
    case.assert_matches(f"{prefix}scores/sta", out.scores[rows], 1e-4)


def assert_losses_match(losses, case, prefix):
    for name in case.under(prefix).keys() - {"total", "object"}:
        case.assert_matches(prefix + name, torch.stack([losses[f"{name}/{group}"] for group in GROUPS]), 1e-4)
    case.assert_matches(f"{prefix}total", sum(losses.values()), 1e-4)


def check_inference(model, case):
    videos = [detections(case, f"video{number}/") for number in range(4)]
    with torch.no_grad():
        out = model(videos)
        first_frame = replace(videos[3], pairs=videos[3].pairs[:3], union_features=videos[3].union_features[:3])
        torch.testing.assert_close(
            model(first_frame).scores.cpu(), case.tensor("video3/scores/sta")[:3], rtol=0, atol=1e-4
        )
    for number, rows in enumerate(torch.arange(sum(out.counts)).split(out.counts)):
        prefix, video = f"video{number}/", videos[number]
        assert_outputs_match(model, out, case, prefix, rows)
        case.assert_matches(f"{prefix}box_masks", box_masks(video.boxes[video.pairs]), 1e-4)
        case.assert_matches(f"{prefix}contact_set", likely_causes(out.logits["skel"][rows], model.config), 0)
        logits, config = {name: x[rows] for name, x in out.logits.items()}, replace(model.config, loss="margin")
        margin = predicate_losses(logits, [case.tensor(f"{prefix}targets")], [len(rows)], config)
        assert_losses_match(margin, case, f"{prefix}margin_loss/")


def check_gradients(model, case, prefix):
    video, layout = detections(case, prefix), stket_layout(model)
    video.features.requires_grad_()
    model.zero_grad()
    losses = model.losses([video], [case.tensor(f"{prefix}targets")])
    assert_losses_match(losses, case, f"{prefix}loss/")
    sum(losses.values()).backward()

    def gradient(name):
        places = [layout[f"{name}[{part}]"] for part in "qkv"] if "in_proj" in name else [layout.get(name)]
        return video.features.grad if name == "features" else torch.cat([x.view(x.tensor.grad) for x in places])

    for folder, step in (("grad/", 1), ("grad_columns/", 16)):
        for name, recorded in case.under(prefix + folder).items():
            assert (
                np.abs(gradient(name)[..., ::step].cpu().numpy() - recorded).max() <= 1e-4 * np.abs(recorded).max()
            ), name
    norms = torch.stack([gradient(name).double().norm() for name in case.config["grad_norm_keys"]]).cpu()
    torch.testing.assert_close(norms.float(), case.tensor(f"{prefix}grad_norms").float(), rtol=1e-4, atol=1e-5)


def check_training(model, case, video, targets):
    """One pass with no dropout, after which the running statistics are put back."""
    before, layout = {name: x.clone() for name, x in model.named_buffers()}, stket_layout(model)
    with torch.no_grad():
        assert_losses_match(model.train().losses([video], [targets]), case, "video0/train/loss/")
        for name in case.under("video0/train/buffers/"):
            case.assert_matches(f"video0/train/buffers/{name}", layout[name].tensor, 1e-4)
        assert_outputs_match(model, model([video]), case, "video0/train/")
    model.eval().load_state_dict(before, strict=False)


@torch.no_grad()
def check_protocol(model, protocol):
    from statm_models.families.stket.detector import union_features

    case, layout = load_case("stket", protocol, weights=False), stket_layout(model)
    for name, bias in case.weights.items():
        layout[name].view(layout[name].tensor).copy_(torch.tensor(bias))
    model.config = replace(model.config, protocol=protocol)
    given = {name: case.tensor(f"video0/{name}") for name in ("features", "boxes", "box_frame", "detector_probs")}
    frames = given["box_frame"].numpy()
    if protocol == "sgcls":
        true = detections(case, "video0/train/", **given, labels=case.tensor("video0/labels"))
        check_training(model, case, true, case.tensor("video0/train/targets"))
        case.assert_matches("video0/object_logits", logits := model.classifier([true]), 1e-4)
        source, probs = np.arange(len(frames)), logits[:, 1:].softmax(1).cpu().numpy()
    else:
        source, probs = merge_detections(given["boxes"].numpy(), given["detector_probs"].numpy(), frames)
    labels, scores, pairs = map(torch.tensor, label(probs, frames[source], protocol == "sgcls"))
    found = {"source_box": torch.tensor(source), "labels": labels, "pairs": pairs, "object_scores": scores}
    for name, x in found.items():
        case.assert_matches(f"video0/out/{name}", x, 1e-5)
    given, maps = {name: x[source] for name, x in given.items()}, case.tensor("video0/feature_maps")
    by_frame = (pairs[given["box_frame"][pairs[:, 0]] == frame] for frame in range(len(maps)))
    unions = torch.cat(
        [union_features(x[None], given["boxes"], each, 1.25) for x, each in zip(maps, by_frame, strict=True)]
    )
    case.assert_matches("video0/out/union_features", unions[:, ::128], 1e-4)
    video = Detections(**given, union_features=unions, labels=labels, pairs=pairs, object_scores=scores)
    assert_outputs_match(model, model([video]), case, "video0/")


def check_arithmetic(model, folded):
    """On the costliest video of 30 frames and 63 pairs: nearly every chain is full."""
    from bench.stket import example_video, gigaflop

    video, targets = example_video(model.config)
    assert 25 < gigaflop(lambda: folded([video])) <= 30
    assert 100 < gigaflop(lambda: sum(model.losses([video], [targets]).values()).backward()) <= 130


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_released_model(device):
    case, model = load_case("stket", "predcls"), create("stket", dropout=0.0).to(device).eval()
    load_weights(model, case.weights)
    # The release also counts three heads that nothing uses.
    assert sum(p.numel() for p in model.parameters()) + 26 * 1937 == 219_278_059
    check_inference(model, case)
    folded = model.folded()
    check_inference(folded, case)
    check_arithmetic(model, folded)
    del folded
    for prefix in ("video0/", "video1/"):
        check_gradients(model, case, prefix)
    check_training(model, case, detections(case, "video0/"), case.tensor("video0/targets"))
    pytest.importorskip("torchvision")
    for protocol in ("sgcls", "sgdet"):
        check_protocol(model, protocol)


def test_knowledge_is_counted_as_the_authors_did():
    case = load_case("stket", "knowledge")
    owners, labels, targets = (case.arrays[name] for name in ("pair_video", "object_labels", "targets"))
    tables = count_knowledge([(labels[owners == v], targets[owners == v]) for v in np.unique(owners)], STKETConfig())
    for name, table in zip(("spatial_knowledge", "temporal_knowledge"), tables, strict=True):
        case.assert_matches(name, table, 1e-6)
