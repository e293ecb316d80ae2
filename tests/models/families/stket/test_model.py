import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.stket import example_video
from statm_kernels import use_backend
from statm_models import Detections, create
from statm_models.families.stket import groups
from statm_models.families.stket.labelling import assign, label, merge_detections
from statm_models.families.stket.rows import rows_of
from statm_models.metrics.recall import Graph, Recall
from tests.support.small_models import SMALL_STKET
from tests.support.stket import PAIRS_PER_FRAME, examples, gradients, model_with_knowledge

VARIANTS = [
    ("stket", {}),
    ("stket_paper", {}),
    ("stket", {"protocol": "sgcls", "loss": "margin"}),
    ("stket", {"tkel_layers": 0, "sta_layers": 0}),
    ("stket_paper", {"tkel_layers": 0, "sta_layers": 3, "matching": "label"}),
    ("stket", {"sta_layers": 0, "tkel_layers": 1, "skel_layers": 1}),
    ("stket", {"spatial_knowledge": False, "temporal_knowledge": False, "window": 1}),
    ("stket", {"knowledge_losses": False, "object_classes": 5, "predicates": (2, 1, 3), "not_contacting": None}),
]


@pytest.mark.parametrize(("preset", "changes"), VARIANTS, ids=str)
def test_packed_videos_give_what_they_give_alone(preset, changes):
    model = model_with_knowledge(preset, **changes)
    (videos, targets), twin = examples(model), copy.deepcopy(model)
    packed, alone = (
        gradients(model, videos, targets),
        [gradients(twin, [v], [t]) for v, t in zip(videos, targets, strict=True)],
    )
    for name, gradient in packed.items():
        torch.testing.assert_close(
            gradient, sum(each.get(name, 0) for each in alone) / len(alone), rtol=1e-3, atol=1e-5
        )
    torch.testing.assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    out = model.eval()(videos)
    assert out.counts == list(map(sum, PAIRS_PER_FRAME))
    for each in (model, model.folded()):
        alone = torch.cat([each([video]).scores for video in videos])
        torch.testing.assert_close(alone, out.scores, rtol=1e-4, atol=1e-5)


def test_the_backends_agree(backend, device):
    model = model_with_knowledge(heads=2).to(device)
    videos, targets = examples(model, PAIRS_PER_FRAME[:2])
    got = gradients(model, videos, targets)
    with use_backend("reference"):
        torch.testing.assert_close(got, gradients(model, videos, targets), rtol=1e-3, atol=1e-5)


def test_mixed_precision_with_dropout_trains():
    model = model_with_knowledge(dropout=0.1, protocol="sgdet")
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.losses(*examples(model))
    sum(losses.values()).backward()
    assert len(losses) == 16
    assert all(p.grad.isfinite().all() and p.grad.any() for name, p in model.named_parameters() if "key" not in name)


@pytest.mark.parametrize(("preset", "first_blind"), [("stket", 1), ("stket_paper", 3)])
def test_only_the_first_window_sees_the_future(preset, first_blind):
    model = model_with_knowledge(preset, **{"match_iou": 0.0} if preset == "stket_paper" else {}).eval()
    video, _ = example_video(model.config, (1,) * 8)
    video.union_features.requires_grad_()
    scores = model(video).scores
    for frame in range(8):
        seen = torch.autograd.grad(scores[frame].sum(), video.union_features, retain_graph=True)[0].flatten(1).any(1)
        assert seen.nonzero().flatten().tolist() == list(range(max(frame - 4, 0), max(frame, first_blind) + 1))


def test_the_papers_chains_follow_overlap_within_a_window_of_frames():
    config = create("stket_paper", **SMALL_STKET, window=3).config
    video, _ = example_video(config, (2, 2, 0, 2, 1))
    video.labels[video.labels > 1] = 2
    video.boxes[video.pairs[:, 1]] = torch.tensor([0.0, 0, 9, 9]) + torch.tensor([0, 50, 51, 1, 2, 90, 3])[:, None]
    rows = rows_of([video], config)
    chains = groups.chains(rows, groups.neighbours(rows, config), config, "cpu")
    members, positions = ([part.tolist() for part in x.tensor_split(chains.offsets[1:-1])] for x in chains[1:3])
    assert members == [[0, 3], [1, 2], [1, 2], [0, 3], [3, 4], [5], [4, 6]]
    assert positions == [[0, 1]] * 4 + [[0, 2], [2], [1, 2]]
    assert chains.members[chains.wanted].tolist() == list(range(7))


def test_no_host_read_and_no_loop_over_frames():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            names.append(op.overloadpacket.__name__)
            return op(*arguments, **keywords or {})

    model, counts = model_with_knowledge(protocol="sgcls"), []
    for frames in (5, 40):
        names, given = [], examples(model, [(2,) * frames])
        with Calls():
            gradients(model, *given)
        assert not {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"} & set(names)
        counts.append(len(names))
    assert counts[0] == counts[1]


@pytest.mark.gpu
def test_the_device_is_not_read_when_detections_come_from_the_host():
    model = model_with_knowledge().cuda()
    given = examples(model)
    gradients(model, *given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(model, *given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in found.values())


def test_a_union_box_of_no_size_is_finite():
    model = model_with_knowledge()
    video, targets = example_video(model.config, (1, 1))
    video.boxes[:] = 7
    assert all(x.isfinite().all() for x in gradients(model, [video], [targets]).values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda video: {"labels": video.labels + 40}, ValueError, "video 0: labels must lie between 0 and 36"),
        (lambda video: {"labels": video.labels.float()}, TypeError, "labels must hold integers"),
        (lambda video: {"pairs": video.pairs - 1}, ValueError, "pairs must lie between"),
        (lambda video: {"pairs": video.pairs.flip(0)}, ValueError, "ordered by frame"),
        (lambda video: {"boxes": video.boxes[:, [2, 3, 0, 1]]}, ValueError, "x1 <= x2"),
        (lambda video: {"features": video.features[:, 1:]}, ValueError, "features must have shape"),
        (lambda video: {"union_features": video.union_features[1:]}, ValueError, "union_features must have shape"),
        (lambda video: {"object_scores": torch.ones(2)}, ValueError, "object_scores must have shape"),
    ],
)
def test_bad_detections_are_named(change, error, message):
    model = create("stket", **SMALL_STKET)
    video, _ = example_video(model.config)
    with pytest.raises(error, match=message):
        model([replace(video, **change(video))])


def test_arrays_serve_as_tensors_do():
    model = model_with_knowledge().eval()
    video, _ = example_video(model.config)
    arrays = Detections(
        **{name: x.numpy().astype(float if x.is_floating_point() else np.int32) for name, x in video.tensors().items()}
    )
    assert torch.equal(model(arrays).scores, model(video).scores)


def test_sgdet_training_adds_a_true_box_whose_detection_is_taken():
    detected = np.array([[0, 0, 9, 9], [50, 50, 59, 59], [0, 0, 9, 10], [100, 0, 109, 9]], float)
    true = np.array([[0, 0, 9, 9], [50, 50, 59, 59], [51, 50, 60, 59]], float)
    labels, claimed = assign(detected, true, np.array([1, 5, 7]))
    assert (labels.tolist(), claimed.tolist()) == ([1, 5, 1, 0], [0, 1, -1])
    assert assign(detected[:0], true, np.array([1, 5, 7]))[1].tolist() == [-1] * 3


def test_a_frame_without_detections_has_no_pairs():
    source, probs = merge_detections(np.zeros((0, 4)), np.zeros((0, 36)), np.zeros(0, int))
    assert label(probs, source, thin_duplicates=True).pairs.shape == (0, 2)


def test_equal_scores_do_not_all_rank_first_and_no_pairs_score_zero():
    video, targets = example_video(create("stket", **SMALL_STKET).config, (9,))
    truth = Graph(
        *(x.numpy() for x in (video.boxes, video.box_frame, video.labels, video.pairs, torch.ones_like(targets)))
    )
    nothing, recall = truth._replace(pairs=truth.pairs[:0], predicates=truth.predicates[:0]), Recall()
    for pair in ((truth, truth), (truth, nothing), (nothing, truth)):
        recall.add(*pair)
    assert recall.by_frame[2].tolist() == [[k / 234, 0] for k in (10, 20, 50, 100)]
