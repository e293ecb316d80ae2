import pytest
import torch

from statm_kernels import time_space_attention
from statm_kernels.diagnostics import rivals

CPU = torch.device("cpu")


@pytest.mark.parametrize("rival", dict.fromkeys(rivals.EAGER + rivals.COMPILED))
@pytest.mark.parametrize("separate", [False, True])
def test_rivals_compute_the_op(rival, separate):
    inputs = rivals.Workload(2, 3, 5, 4, 8).inputs(CPU)
    expected = time_space_attention(*inputs, separate=separate)
    got = [out.transpose(1, 2) for out in rival(*map(rivals.heads_first, inputs), separate)]
    torch.testing.assert_close(got, list(expected) if separate else [expected])
