import pytest
import torch
from torch.nn import functional

from statm_kernels import use_backend
from statm_kernels.ops.convolution.op import doubling_conv
from tests.support.compare import assert_agree, evaluate
from tests.support.image_cases import Convolution


@pytest.mark.parametrize("late", [False, True])
def test_doubling_slides_the_kernel_over_an_input_with_zeros_between_its_pixels(late):
    x, weight = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 5, 5)
    spread = torch.zeros(2, 3, 8, 10)
    spread[:, :, int(late) :: 2, int(late) :: 2] = x
    torch.testing.assert_close(doubling_conv(x, weight, late=late), functional.conv2d(spread, weight, padding=2))


@pytest.mark.private_api
@pytest.mark.parametrize("form", ["5x5", "late"])
def test_the_thread_count_changes_no_bit(form):
    case, previous, results = Convolution(form, 40, 70), torch.get_num_threads(), []
    arguments = case.arguments()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with use_backend("cpp"):
                results.append(evaluate(arguments, case.op))
    finally:
        torch.set_num_threads(previous)
    assert_agree(*results, 0)


@pytest.mark.parametrize("form", ["3x3", "early"])
def test_second_derivatives(form):
    case = Convolution(form)
    arguments = case.arguments()

    def second():
        (first,) = torch.autograd.grad(case.op(**arguments).square().sum(), arguments["x"], create_graph=True)
        return {"weight": torch.autograd.grad(first.square().sum(), arguments["weight"])[0]}

    got = second()
    with use_backend("reference"):
        assert_agree(got, second(), 1e-4)
