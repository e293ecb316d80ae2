import pytest

from statm_kernels.runtime.compat import PRIVATE_API
from tests.support.image_cases import assert_group_norm_matches_float64

needs_kernel = pytest.mark.skipif(not PRIVATE_API, reason="the public path leaves this to torch, which is less exact")


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("channels", "groups", "side", "joins"),
    [pytest.param(64, 32, 128, False, marks=needs_kernel), (21, 3, 5, True), (6, 1, 1, True)],
)
def test_the_group_norm_keeps_its_digits_on_a_flat_image(channels, groups, side, joins, order):
    assert_group_norm_matches_float64(channels, groups, side, joins, order)
