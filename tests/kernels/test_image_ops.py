import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

from statm_kernels import use_backend
from statm_kernels.ops.convolution.op import conv, doubling_conv
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.ops.readout import rectified_readout
from tests.kernels.cases import TOLERANCE, assert_agree, evaluate, evaluate_exactly


@dataclass(frozen=True)
class Convolution:
    form: str = "5x5"
    height: int = 9
    width: int = 14
    inputs: int = 16
    outputs: int = 32
    relu: bool = True
    frozen: tuple = ()

    def arguments(self):
        kernel, images = 3 if self.form == "3x3" else 5, 1 + 300 // (self.height * self.width)
        weight = torch.randn(self.outputs, self.inputs, kernel, kernel) / (kernel * self.inputs**0.5)
        # Far from the ReLU's kink, where rounding would flip a unit.
        bias = 9.0 * torch.randn(self.outputs).sign()
        tensors = {"x": torch.randn(images, self.inputs, self.height, self.width), "weight": weight, "bias": bias}
        return {name: x.requires_grad_(name not in self.frozen) for name, x in tensors.items()} | {"relu": self.relu}

    def op(self, **arguments):
        return (
            conv(**arguments) if self.form in ("3x3", "5x5") else doubling_conv(**arguments, late=self.form == "late")
        )

    def assert_matches_float64(self):
        arguments = self.arguments()
        assert "Winograd" in self.op(**arguments).grad_fn.name()
        assert_agree(evaluate(arguments, self.op), evaluate_exactly(arguments, self.op), 1e-4)


convolutions = st.builds(
    Convolution,
    form=st.sampled_from(["3x3", "5x5", "late", "early"]),
    height=st.sampled_from([1, 4, 6, 13, 50]),
    width=st.sampled_from([2, 7, 12, 41]),
    inputs=st.sampled_from([16, 48, 64]),
    outputs=st.sampled_from([16, 32, 48, 128]),
    relu=st.booleans(),
    frozen=st.sampled_from([(), ("x",), ("weight", "bias")]),
)


@pytest.mark.parametrize("late", [False, True])
def test_doubling_slides_the_kernel_over_an_input_with_zeros_between_its_pixels(late):
    x, weight = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 5, 5)
    spread = torch.zeros(2, 3, 8, 10)
    spread[:, :, int(late) :: 2, int(late) :: 2] = x
    torch.testing.assert_close(doubling_conv(x, weight, late=late), functional.conv2d(spread, weight, padding=2))


@pytest.mark.parametrize("form", ["5x5", "late"])
def test_the_thread_count_changes_no_bit(form):
    case, previous, results = Convolution(form, 40, 70), torch.get_num_threads(), []
    arguments = case.arguments()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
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


def assert_readout_matches_float64(images, positions, width, outputs, dtype, device):
    shapes = {"x": (images, positions, width), "shift": (width,), "weight": (outputs, width), "bias": (outputs,)}
    arguments = {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}
    assert_agree(
        evaluate(arguments, rectified_readout), evaluate_exactly(arguments, rectified_readout), TOLERANCE[dtype]
    )


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 70, 64, 4), torch.float32),
        ((1, 1100, 6, 1), torch.float32),
        ((3, 40, 128, 16), torch.bfloat16),
        ((2, 33, 20, 5), torch.float16),
        ((0, 9, 4, 2), torch.float32),
    ],
    ids=str,
)
def test_the_readout(backend, device, sizes, dtype):
    assert_readout_matches_float64(*sizes, dtype, device)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("channels", "groups", "side", "joins"), [(64, 32, 128, False), (21, 3, 5, True), (6, 1, 1, True)]
)
def test_the_group_norm_keeps_its_digits_on_a_flat_image(channels, groups, side, joins, order):
    norm = torch.nn.GroupNorm(groups, channels)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    x, residual, cotangent = torch.randn(3, 2, side, side, channels).movedim(4, 2)
    results = []
    for dtype in (torch.float32, torch.float64):
        layer = copy.deepcopy(norm).to(dtype)
        leaves = [each.to(dtype).requires_grad_() for each in (x + 30 * (not joins), residual.clone())] + [
            *layer.parameters()
        ]
        with use_backend("cpp" if dtype == torch.float32 else "reference"):
            out = group_norm(layer, leaves[0], leaves[1] if joins else None, joins)
        grads = torch.autograd.grad(out, leaves, cotangent.to(dtype), create_graph=order == 2, materialize_grads=True)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves, materialize_grads=True)
        results.append(dict(enumerate([out, *grads])))
    assert_agree(*results, 2e-5 if order == 1 else 1e-3)
