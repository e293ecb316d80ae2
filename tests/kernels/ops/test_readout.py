import pytest
import torch

from tests.support.image_cases import assert_readout_matches_float64


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 70, 64, 4), torch.float32),
        ((1, 1100, 6, 1), torch.float32),
        ((3, 40, 128, 16), torch.bfloat16),
        ((2, 33, 20, 5), torch.float16),
        ((2, 70, 100, 8), torch.bfloat16),
        ((0, 9, 4, 2), torch.float32),
    ],
    ids=str,
)
def test_the_readout(backend, device, sizes, dtype):
    assert_readout_matches_float64(*sizes, dtype, device)
