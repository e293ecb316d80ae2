import pytest
import torch

from statm_models import ari, fg_ari, miou
from tests.support.recorded import case_names, load_case


@pytest.mark.parametrize("name", case_names("metrics"))
def test_recorded_case(name):
    case = load_case("metrics", name)
    labels = [case.tensor(key) for key in ("true", "pred", "padding_mask")]
    case.assert_matches("ari_float64", ari(*labels), 1e-12)
    case.assert_matches("fg_ari_float64", fg_ari(*labels), 1e-12)


def test_only_the_true_background_is_left_out():
    true, predicted = torch.tensor([[0, 0, 1, 1, 2, 2]]), torch.tensor([[0, -5, 0, 0, 10**12, 10**12]])
    assert fg_ari(true, predicted).tolist() == [1]
    assert ari(true, predicted).tolist() == [pytest.approx(4 / 9)]


def test_bad_labels_are_named():
    labels = torch.zeros(2, 3, dtype=torch.int64)
    with pytest.raises(TypeError, match="argmax"):
        fg_ari(labels, labels.float())
    with pytest.raises(ValueError, match="predicted must have the shape"):
        ari(labels, labels[:1])


@pytest.mark.parametrize("score", [ari, fg_ari, miou])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64"])
def test_numpy_arrays_score_as_tensors_do(score, dtype):
    true, predicted = torch.randint(4, (2, 2, 3, 5, 5))
    counted = torch.rand(true.shape) < 0.8
    arrays = true.numpy().astype(dtype), predicted.numpy().astype(dtype), counted.numpy()
    expected = score(true, predicted, counted)
    assert torch.equal(score(*(array[..., ::-1] for array in arrays)), expected)
    assert torch.equal(score(arrays[0], predicted, arrays[2]), expected)
    with pytest.raises(TypeError, match="true must be a tensor or a NumPy array, got list"):
        score(true.tolist(), predicted)
