import pytest
import torch
from torch.nn import functional

from statm_kernels.ops.linear.op import linear


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(70,), (0, 70), (3, 67, 70)])
def test_values_and_two_orders_of_gradients_are_torchs(shape, relu):
    leaves = [torch.randn(each, requires_grad=True) for each in (shape, (33, 70), (33,))]

    def results(layer):
        loss = layer(*leaves).sin().sum()
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        second = torch.autograd.grad(torch.autograd.grad(loss, leaves[0], create_graph=True)[0].sum(), leaves[1])
        return layer(*leaves), first, second

    expected = results(lambda *given: functional.linear(*given).relu() if relu else functional.linear(*given))
    torch.testing.assert_close(results(lambda *given: linear(*given, relu)), expected, rtol=1e-3, atol=1e-2)
