import pytest
import torch
from torch.nn.utils import prune

import statm_models
from statm_kernels.runtime.precision import float32_math

pytest.importorskip("torchvision")
pytest.importorskip("lightning")
from statm_models.families.stket import detector as detecting


@pytest.mark.parametrize("number", [0, 1])
@torch.no_grad()
def test_the_detector_is_the_authors(number, detector_case, detector_file):
    case = detector_case
    detector, prefix = statm_models.load(detector_file), f"frame{number}/"
    view = detector(case.tensor(f"{prefix}image").movedim(2, 0), case.config["short_side"][number])
    found, real = detector.detect(view), case.config["real_proposals"][number]

    def assert_close(name, got, tolerance, rows=slice(None)):
        torch.testing.assert_close(got, case.tensor(prefix + name)[rows].float(), rtol=0, atol=tolerance)

    case.assert_matches("anchors", detecting.anchors(), 0)
    assert_close("feature_map", view.maps[0, ::16], 1e-3)
    assert_close("rpn_scores", detector.objectness(view)[0], 1e-4)
    assert_close("proposals", detector.propose(view), 0.02, slice(real))
    assert_close("out/boxes", found.boxes, 0.02)
    assert_close("out/detector_probs", found.probs, 1e-4)
    assert_close("out/features", found.features[:, ::8], 1e-3)
    if number == 0:
        given, pairs = (
            detector.describe(view, case.tensor("frame0/given/boxes")),
            torch.tensor([[0, 1], [0, 2], [0, 3]]),
        )
        assert_close("given/features", given.features[:, ::8], 1e-3)
        assert_close("given/detector_probs", given.probs, 1e-4)
        assert_close(
            "given/union_features", detecting.union_features(view.maps, given.boxes, pairs, view.scale)[:, ::128], 1e-3
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("_few_proposals")
@torch.no_grad()
def test_the_detector_is_exact_where_torch_allows_tf32(detector_case, detector_file):
    detector = statm_models.load(detector_file).cuda()
    frame = detector_case.tensor("frame0/image").movedim(2, 0)

    def outputs(tf32):
        with float32_math(tf32=tf32):
            view = detector(frame, short_side=32)
            found = detector.detect(view)
            return view.maps, detector.objectness(view), found, detector.describe(view, detector.propose(view))

    torch.testing.assert_close(outputs(tf32=True), outputs(tf32=False), rtol=0, atol=0)


@torch.no_grad()
def test_freezing_the_detector_keeps_what_the_user_edited():
    detector = detecting.Detector().eval()
    block = detector.RCNN_base[4][0]
    for norm in (block.bn1, block.bn2, block.bn3):
        norm.running_var.uniform_(2, 4)
    prune.l1_unstructured(block.conv1, "weight", 0.5)
    block.bn2.register_forward_hook(lambda module, inputs, out: 2 * out)
    x = torch.randn(1, 64, 4, 4)
    expected = block(x)
    detector.freeze()
    assert isinstance(block.bn3, torch.nn.Identity)
    torch.testing.assert_close(block(x), expected, rtol=1e-4, atol=1e-4)
