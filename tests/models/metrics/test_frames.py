import pytest

from statm_models.metrics.frames import image_scores, mask_scores, predicted_ids
from tests.support.recorded import assert_all_match, load_case


def test_the_metrics():
    pytest.importorskip("scipy")
    case = load_case("slotformer", "metrics")
    true, predicted, ids, masks = (
        case.tensor(f"in/{name}").flatten(0, 1) for name in ("true_video", "predicted_video", "true_ids", "soft_masks")
    )
    found = image_scores(true / 2 + 0.5, predicted / 2 + 0.5) | mask_scores(ids, masks)
    found["predicted_ids"] = predicted_ids(masks)
    assert_all_match(case, {name: x.unflatten(0, (2, 3)) for name, x in found.items()})
    assert mask_scores(0 * ids, masks)["fg_miou"].isnan().all()
