import pytest
import torch

from statm_models import miou


def test_miou_with_hints_scores_each_object_against_its_own_slot():
    true, predicted = torch.tensor([[0, 0, 1, 1, 2, 2, 3, 3]] * 2), torch.tensor([[0, 1, 1, 1, 0, 0, 2, 2]] * 2)
    hinted = torch.tensor([[True, True, True, True], [True, False, False, False]])
    assert miou(true, predicted, hinted=hinted).tolist() == pytest.approx([2 / 9, 2 / 3])
    assert miou(true * 0, predicted, hinted=hinted).isnan().all()


def test_miou_without_hints_takes_the_best_matching():
    pytest.importorskip("scipy")
    true, predicted = torch.tensor([[0, 0, 1, 1, 2, 2, 3, 3]]), torch.tensor([[0, 1, 1, 1, 0, 0, 2, 2]])
    assert miou(true, predicted).item() == pytest.approx((2 / 3 + 2 / 3 + 1) / 3)
    assert miou(true, predicted * 0).item() == pytest.approx(1 / 12)


def test_hints_may_be_a_numpy_array():
    labels = torch.tensor([[0, 1, 2, 2]])
    assert miou(labels, labels.clamp(max=1), hinted=torch.tensor([[True, False]]).numpy()).tolist() == [1 / 3]
