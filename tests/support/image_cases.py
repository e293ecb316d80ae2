"""The convolution, readout and group norm ops against float64."""

import copy
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

from statm_kernels import use_backend
from statm_kernels.ops.convolution.op import conv, doubling_conv
from statm_kernels.ops.group_norm.op import group_norm
from statm_kernels.ops.readout import rectified_readout
from tests.support.compare import TOLERANCE, assert_agree, evaluate, evaluate_exactly

_TRITON_MARKS = [pytest.mark.triton, pytest.mark.gpu] if torch.cuda.is_available() else [pytest.mark.triton]
# For tests of the `backend` or `device` fixture whose op has no other kernels.
on_triton = pytest.mark.parametrize("backend", [pytest.param("triton", marks=_TRITON_MARKS)], indirect=True)


@dataclass(frozen=True)
class Convolution:
    """The sizes and options of one convolution."""

    form: str = "5x5"  # or "3x3"; or "late" or "early", which double the image's size
    height: int = 9
    width: int = 14
    inputs: int = 16
    outputs: int = 32
    relu: bool = True
    frozen: tuple = ()  # the arguments that need no gradient

    def arguments(self):
        kernel = 3 if self.form == "3x3" else 5
        images = 1 + 300 // (self.height * self.width)
        weight = torch.randn(self.outputs, self.inputs, kernel, kernel) / (kernel * self.inputs**0.5)
        # Far from the ReLU's kink, where rounding would flip a unit.
        bias = 9.0 * torch.randn(self.outputs).sign()
        tensors = {"x": torch.randn(images, self.inputs, self.height, self.width), "weight": weight, "bias": bias}
        return {name: x.requires_grad_(name not in self.frozen) for name, x in tensors.items()} | {"relu": self.relu}

    def op(self, **arguments):
        if self.form in ("3x3", "5x5"):
            return conv(**arguments)
        return doubling_conv(**arguments, late=self.form == "late")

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


def assert_readout_matches_float64(images, positions, width, outputs, dtype, device):
    """Check the readout's outputs and gradients on the current backend against float64."""
    shapes = {"x": (images, positions, width), "shift": (width,), "weight": (outputs, width), "bias": (outputs,)}
    arguments = {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in shapes.items()}
    got = evaluate(arguments, rectified_readout)
    assert_agree(got, evaluate_exactly(arguments, rectified_readout), TOLERANCE[dtype])


def assert_group_norm_matches_float64(channels, groups, side, with_residual, order):
    """Check the C++ group norm, and its first or second derivatives as `order` says, against float64."""
    norm = torch.nn.GroupNorm(groups, channels)
    norm.weight.data.normal_()
    norm.bias.data.normal_()
    x, residual, grad_output = torch.randn(3, 2, side, side, channels).movedim(4, 2)
    offset = 0 if with_residual else 30  # a large mean, which a careless variance loses its digits to
    results = []
    for dtype in (torch.float32, torch.float64):
        layer = copy.deepcopy(norm).to(dtype)
        x_leaf = (x + offset).to(dtype).requires_grad_()
        residual_leaf = residual.clone().to(dtype).requires_grad_()
        leaves = [x_leaf, residual_leaf, *layer.parameters()]
        with use_backend("cpp" if dtype == torch.float32 else "reference"):
            out = group_norm(layer, x_leaf, residual_leaf if with_residual else None, with_residual)
        grads = torch.autograd.grad(out, leaves, grad_output.to(dtype), create_graph=order == 2, materialize_grads=True)
        if order == 2:
            grads = torch.autograd.grad(grads[0].square().sum(), leaves, materialize_grads=True)
        results.append(dict(enumerate([out, *grads])))
    assert_agree(*results, 2e-5 if order == 1 else 1e-3)
