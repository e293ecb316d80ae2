import pytest
import torch
from torch.nn import functional

from statm_kernels import use_backend
from statm_kernels.ops.convolution.bias_relu import OP as BIAS_RELU
from statm_kernels.ops.convolution.op import doubling_conv, transposed_conv
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly
from tests.support.image_cases import Convolution, on_triton


@pytest.mark.parametrize("late", [False, True])
def test_doubling_slides_the_kernel_over_an_input_with_zeros_between_its_pixels(late):
    x, weight = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 5, 5)
    spread = torch.zeros(2, 3, 8, 10)
    spread[:, :, int(late) :: 2, int(late) :: 2] = x
    torch.testing.assert_close(doubling_conv(x, weight, late=late), functional.conv2d(spread, weight, padding=2))


@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (3, 1), (5, 1), (3, 2), (5, 2)])
def test_transposed_conv_is_torchs(kernel_size, stride):
    layer = torch.nn.ConvTranspose2d(16, 32, kernel_size, stride, kernel_size // 2, output_padding=stride - 1)
    x = torch.randn(2, 16, 17, 16)
    got = transposed_conv(x, layer.weight.transpose(0, 1), layer.bias, relu=True, stride=stride)
    torch.testing.assert_close(got, layer(x).relu(), atol=1e-4, rtol=0)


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


def fused_bias_relu(x, bias):
    return BIAS_RELU((x, bias), ())[0]


def bias_relu_arguments(rows, columns, dtype, device):
    shapes = {"x": (*rows, *columns), "bias": columns}
    return {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}


@on_triton
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [
        ((2, 7, 5), (64,), torch.bfloat16),
        ((3,), (2, 3, 16), torch.float32),
        ((67,), (21,), torch.float16),
        ((0,), (64,), torch.float32),
    ],
    ids=str,
)
def test_the_fused_bias_and_relu_match_float64(device, rows, columns, dtype):
    arguments = bias_relu_arguments(rows, columns, dtype, device)
    got = evaluate(arguments, fused_bias_relu)
    assert_agree(got, evaluate_exactly(arguments, fused_bias_relu), TOLERANCE[dtype])
    with torch.no_grad():
        assert torch.equal(fused_bias_relu(**arguments), got["out 0"])


@on_triton
@pytest.mark.private_api
def test_the_fused_relu_saves_only_bits_and_has_second_derivatives(device):
    arguments = bias_relu_arguments((3,), (5, 8), torch.float32, device)
    out = fused_bias_relu(**arguments)
    assert [(x.shape, x.dtype) for x in out.grad_fn.saved_tensors] == [((3, 2), torch.int32)]

    def first_derivatives(x, bias):
        return torch.autograd.grad(fused_bias_relu(x, bias).square().sum(), (x, bias), create_graph=True)

    assert_agree(evaluate(arguments, first_derivatives), evaluate_exactly(arguments, first_derivatives), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["5x5", "late", "early"])
def test_a_gpu_convolves_as_a_cpu_does(form):
    case = Convolution(form)
    arguments = case.arguments()

    def on_gpu(x, weight, bias, relu):
        x = x.cuda().contiguous(memory_format=torch.channels_last)
        return case.op(x=x, weight=weight.cuda(), bias=bias.cuda(), relu=relu).cpu()

    assert_agree(evaluate(arguments, on_gpu), evaluate_exactly(arguments, case.op), 1e-4)
